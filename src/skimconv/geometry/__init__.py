"""Immutable descriptions of where windows fall, shared by every backend and by the gradients."""

from skimconv.geometry.convolution import PADDING_MODES as PADDING_MODES
from skimconv.geometry.convolution import Axis as Axis
from skimconv.geometry.convolution import Geometry as Geometry
from skimconv.geometry.convolution import Leg as Leg
from skimconv.geometry.convolution import Phase as Phase
from skimconv.geometry.pooling import AdaptiveAxis as AdaptiveAxis
from skimconv.geometry.pooling import Pooling as Pooling
from skimconv.geometry.pooling import SlidingAxis as SlidingAxis
from skimconv.geometry.pooling import Spans as Spans
