"""Turns the ways of writing strides, paddings and sizes into one list of integers per axis."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import torch

from skimconv.core.cache import Cache
from skimconv.ops.library import check_not_traced

R = TypeVar("R")
Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

# Kernels find positions in float64, which these keep exact.
MAX_RANK = 16
MAX_STEP = 2**31 - 1
MAX_ELEMENTS = 2**40  # of a dense result: terabytes, whose tables alone would exhaust memory first

# Of the text of arguments: symbolic sizes and tensors do not mean the same each time.
is_literal = re.compile(r"([][(), 0-9]|'[a-z]*'|None|True|False)*").fullmatch


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def integer(name: str, value: object, least: int, whole: object = None) -> int:
    """`value` as an int; `whole` is the argument that it is a part of, for the message."""
    shown = value if whole is None else whole
    if type(value) is not int:
        if not is_integer(value):
            raise TypeError(f"{name} is {shown!r}, but must be made of integers")
        value = value if isinstance(value, torch.SymInt) else int(value)  # type: ignore[call-overload]
    number: int = value  # type: ignore[assignment]
    if not least <= number <= MAX_STEP:
        raise ValueError(f"{name} is {shown!r}, but must be from {least} to {MAX_STEP}")
    return number


def _entries(name: str, value: object, rank: int) -> list[object]:
    entries = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(entries) not in (1, rank):
        raise ValueError(
            f"{name} is {value!r}, but needs one entry, or one for each of {rank} spatial axes"
        )
    return entries if len(entries) == rank else entries * rank


def per_axis(name: str, value: Ints, rank: int, least: int) -> list[int]:
    if type(value) is int:
        return [integer(name, value, least)] * rank
    return [integer(name, entry, least, value) for entry in _entries(name, value, rank)]


def padding_pairs(
    padding: Padding, sizes: Sequence[int], windows: Sequence[int], stride: Sequence[int]
) -> list[tuple[int, int]]:
    """(before, after) for each axis of an input of `sizes`."""
    if not isinstance(padding, str):
        return [_pair(entry, padding) for entry in _entries("padding", padding, len(sizes))]
    if padding == "valid":
        return [(0, 0)] * len(sizes)
    if padding == "full":
        return [(window - 1, window - 1) for window in windows]
    if padding == "same":
        totals = [
            max((size - 1) // step * step + window - size, 0)
            for size, window, step in zip(sizes, windows, stride, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    raise ValueError(f'padding is {padding!r}, but as a name it must be "valid", "same" or "full"')


def _pair(entry: object, padding: Padding) -> tuple[int, int]:
    if not isinstance(entry, (tuple, list)):
        both = integer("padding", entry, 0, padding)
        return both, both
    if len(entry) != 2:
        raise ValueError(f"padding is {padding!r}, but a pair in it must be (before, after)")
    return integer("padding", entry[0], 0, padding), integer("padding", entry[1], 0, padding)


def check_rank(name: str, rank: int) -> None:
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"{name} gives {rank} spatial axes, but there must be 1 to {MAX_RANK}")


def check_result_size(
    shape: Sequence[int],
    like: torch.Tensor,
    advice: str = "check the padding, stride and output size, or use a SparseTensor",
) -> None:
    """A result without memory may have any size, and symbolic sizes must not be compared."""
    is_real = type(like) in (torch.Tensor, torch.nn.Parameter) and not like.is_meta
    if is_real and math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(
            f"the result would have shape {list(shape)}, but a dense one has at most 2^40 "
            f"elements: {advice}"
        )


def remembered(normalise: Callable[..., R]) -> Callable[..., R]:
    """Cache a function of shapes and plain arguments, which costs as much as a small kernel.

    The key is their text, which tells 1 from 1.0 and True, and exists for lists too.
    """
    known: Cache[str, R] = Cache(1024)

    @functools.wraps(normalise)
    def look_up(*arguments: object) -> R:
        if torch.compiler.is_compiling():
            return normalise(*arguments)
        key = repr(arguments)
        result = known.get(key)
        if result is None:
            check_not_traced()  # its sizes are tensors, which are never known
            result = normalise(*arguments)
            if is_literal(key):
                known.put(key, result)
        return result

    return look_up
