"""The front end for PyTorch models: record a call, check the trace, and lower it to a graph."""


class CaptureError(Exception):
    """The model does something that a graph cannot hold."""


class ReadsDataError(CaptureError):
    """Its Python code learns something about the values of its inputs."""


class RefusedInputsError(CaptureError):
    """The model itself raises on one call's values, which says nothing about the next call."""


class SparseLayerError(CaptureError):
    """The sizes after such a layer depend on the data."""
