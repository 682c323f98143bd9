"""The front end for PyTorch models: trace, check the trace, and lower it to a graph."""


class CaptureError(Exception):
    """The model does something that a graph cannot hold."""


class RefusedInputsError(CaptureError):
    """The model itself raises on one call's values, which says nothing about the next call."""
