"""Sparse input without a grid: signed coordinates at a stride, and operations between two sets."""

from skimconv.ops.coordinates.points import interpolate as interpolate
from skimconv.ops.coordinates.points import splat as splat
from skimconv.ops.coordinates.sets import Coordinates as Coordinates
from skimconv.ops.coordinates.windows import conv_between as conv_between
from skimconv.ops.coordinates.windows import pool_between as pool_between
