"""MinkowskiEngine's enumerations, with its numbers."""

import enum
from typing import TypeVar

E = TypeVar("E", bound=enum.IntEnum)


class SparseTensorQuantizationMode(enum.IntEnum):
    """How rows at equal coordinates are merged."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(enum.IntEnum):
    """Whether a new input that is given no manager gets its own."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class RegionType(enum.IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2  # no layer takes it, but programs list all three when they are imported


class MinkowskiAlgorithm(enum.IntEnum):
    """Accepted, and without effect."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class ConvolutionMode(enum.IntEnum):
    """Accepted, and without effect."""

    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


def member_of(kind: type[E], name: str, value: int) -> E:
    try:
        return kind(value)
    except ValueError:
        names = ", ".join(each.name for each in kind)
        raise ValueError(f"{name} is {value!r}, but must be one of {names}") from None
