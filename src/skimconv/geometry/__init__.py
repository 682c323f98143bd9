"""Immutable descriptions of where windows fall, shared by every backend and by the gradients."""

from skimconv.geometry.convolution import PADDING_MODES, Axis, Geometry, Leg, Walk
from skimconv.geometry.pooling import AdaptiveAxis, Pooling, SlidingAxis, Spans

__all__ = [
    "PADDING_MODES",
    "AdaptiveAxis",
    "Axis",
    "Geometry",
    "Leg",
    "Pooling",
    "SlidingAxis",
    "Spans",
    "Walk",
]
