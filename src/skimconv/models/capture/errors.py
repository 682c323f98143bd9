class CaptureError(Exception):
    """The model does something that a graph cannot hold."""


class RefusedInputsError(CaptureError):
    """The model itself raises on one call's values, which says nothing about the next call."""
