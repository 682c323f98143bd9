"""Checks a layer's arguments when it is built, rather than at its first call."""

from typing import Any, TypeAlias, TypeVar

from skimconv.core import private
from skimconv.ops.arguments import Ints, Padding, check_rank, integer, padding_pairs

T = TypeVar("T")
StoredPadding: TypeAlias = str | tuple[int | tuple[int, int], ...]


def layer_rank(layer: str, fixed: int | None, ndim: int | None, kernel_size: Ints) -> int:
    """The number of spatial axes: `fixed` by the class, or from `ndim` or `kernel_size`."""
    if ndim is not None:
        rank = integer("ndim", ndim, 1)
        if fixed not in (None, rank):
            raise ValueError(f"ndim is {ndim}, but a {layer} has {fixed} spatial axes")
        check_rank("ndim", rank)
        return rank
    if fixed is not None:
        return fixed
    if not isinstance(kernel_size, (tuple, list)):
        raise ValueError(
            f"kernel_size is {kernel_size!r} and ndim is not given, but {layer} needs its number "
            "of spatial axes: pass ndim=, or a tuple as kernel_size"
        )
    check_rank("kernel_size", len(kernel_size))
    return len(kernel_size)


def stored_padding(padding: Padding, rank: int) -> StoredPadding:
    """A name, or for each axis an int as in PyTorch, and a pair where the two sides differ."""
    ones = [1] * rank
    pairs = padding_pairs(padding, ones, ones, ones)
    if isinstance(padding, str):
        return padding
    return tuple(before if before == after else (before, after) for before, after in pairs)


def applied_padding(layer: Any) -> Any:
    """PyTorch's layers pad, other than with zeros, by a list made when they were built."""
    if layer.padding_mode == "zeros" or (sides := private.padding_as_built(layer)) is None:
        return layer.padding
    return [(sides[start], sides[start + 1]) for start in range(len(sides) - 2, -1, -2)]


def one_input(given: T | None, x: T | None) -> T:
    """A layer's first argument is named `input`, as in PyTorch, or `x`, as in the functions."""
    if given is None and x is not None:
        return x
    if given is None or x is not None:
        found = "neither" if given is None else "both"
        raise TypeError(f"a layer needs one of input and x, but was called with {found}")
    return given
