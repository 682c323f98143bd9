"""What must hold of tensors before a kernel is given their addresses."""

import functools
import math
import numbers
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skimconv.core.layout import byte_range, span
from skimconv.geometry import Pooling

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_OVERLAP_SEARCH_STEPS = 100_000


def check_alike(x: Tensor, **others: Tensor | None) -> None:
    """All are on one device and, except for a mask, of one floating-point dtype."""
    dtype, device = x.dtype, x.device
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"x is {dtype}, but must be float32, float64, bfloat16 or float16: use x.float()"
        )
    for name, other in others.items():
        if other is None:
            continue
        if other.device != device:
            raise ValueError(f"{name} is on {other.device}, but must be with x on {device}")
        if name == "mask":
            check_mask_dtype(other)
        elif other.dtype != dtype:
            raise TypeError(f"{name} is {other.dtype}, but must have the dtype of x, {dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def check_memory(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_storage(name, tensor)


def check_writable(name: str, out: Tensor, **inputs: Tensor | None) -> None:
    """Every element of `out` has memory of its own."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, so it can only be written there")
    if _overlaps_itself(out.shape, out.stride()):
        raise ValueError(
            f"{name} has shape {list(out.shape)} and strides {list(out.stride())}, so it overlaps "
            "itself, but each element needs its own memory"
        )
    start, stop = byte_range(out)
    for other_name, other in inputs.items():
        if other is not None:
            other_start, other_stop = byte_range(other)
            if max(start, other_start) < min(stop, other_stop) and _share_memory(out, other):
                raise ValueError(
                    f"{name} shares memory with {other_name}, but must be separate from it"
                )


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False


class _Addresses:
    """Shows NumPy where a tensor's elements lie. They are never read."""

    def __init__(self, tensor: Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
            "typestr": f"|V{tensor.itemsize}",
            "data": (tensor.data_ptr(), True),
        }


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """Exact, so that different channels of one channels-last buffer count as separate."""
    arrays = np.asarray(_Addresses(first)), np.asarray(_Addresses(second))
    return np.may_share_memory(*arrays, max_work=_OVERLAP_SEARCH_STEPS)  # type: ignore[arg-type]


_FROM_SPARSE = ": use its to_dense(), SparseTensor.from_sparse or PrunedWeight.from_sparse"


def check_strided(name: str, given: object) -> None:
    if not isinstance(given, Tensor):
        advice = ": use torch.from_numpy" if isinstance(given, np.ndarray) else ""
        raise TypeError(f"{name} is a {type(given).__name__}, but must be a torch.Tensor{advice}")
    if given.layout != torch.strided or given.is_nested:
        kind = "nested" if given.is_nested else given.layout
        advice = "" if given.is_nested else _FROM_SPARSE
        raise TypeError(f"{name} is a {kind} tensor, but must be an ordinary strided one{advice}")


def check_storage(name: str, given: Tensor) -> None:
    """A storage can be shrunk or freed under its views, and reading them would crash."""
    if elements := span(given.shape, given.stride()):
        needed = (given.storage_offset() + elements) * given.itemsize
        held = given.untyped_storage().nbytes() if given.data_ptr() or given.is_meta else 0
        if held < needed:
            raise ValueError(f"{name} needs {needed} bytes, but its storage holds {held}")


# Of the integers, floats and bits that PyTorch names, those that it can compare with zero.
_NUMBERS = re.compile(r"torch\.(bool|u?int(8|16|32|64)|b?float(8_\w+|16|32|64)|complex\d+)")
_DTYPES = frozenset(
    each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and _NUMBERS.fullmatch(str(each))
)


def check_mask_dtype(mask: Tensor) -> None:
    if mask.dtype not in _DTYPES:
        raise TypeError(
            f"mask is {mask.dtype}, but must hold booleans or numbers that are neither quantised "
            "nor packed"
        )


def check_mask_shape(shape: Sequence[int], batch: int, spatial: Sequence[int]) -> None:
    leading = list(shape[: -len(spatial)])
    accepted: tuple[list[int], ...] = [], [batch], [batch, 1], [1], [1, 1]
    if list(shape[-len(spatial) :]) != list(spatial) or leading not in accepted:
        raise ValueError(
            f"mask has shape {list(shape)}, but it marks output positions, so its shape must be "
            f"{list(spatial)}, {[batch, *spatial]} or {[batch, 1, *spatial]}"
        )


def as_marks(mask: Tensor, rank: int) -> Tensor:
    """A mask of any accepted form as booleans that broadcast to [N, 1, *spatial]."""
    if mask.dtype != torch.bool:
        check_mask_dtype(mask)
        mask = mask.bool()
    return mask.unsqueeze(1) if mask.ndim == rank + 1 else mask


def as_flags(mask: Tensor, batch: int, spatial: Sequence[int]) -> Tensor:
    return as_marks(mask, len(spatial)).expand(batch, 1, *spatial)


MAX_POOLED_AXIS = 2**29  # each position takes about 60 bytes while the tables are made
MAX_INDEXED_CELLS = 2**31  # each takes 25 bytes or more


def check_pooled_axes(pooling: Pooling) -> None:
    for number, axis in enumerate(pooling.axes):
        if axis.output > MAX_POOLED_AXIS:
            raise ValueError(
                f"the pooling has {axis.output} outputs on spatial axis {number}, but there must "
                "be at most 2^29: pool that axis in pieces"
            )


def check_indexed_cells(what: str, count: int, cells_each: int) -> None:
    if count * cells_each > MAX_INDEXED_CELLS:
        raise ValueError(
            f'there are {count} {what} of up to {cells_each} cells, but the "torch" backend takes '
            "at most 2^31 cells in all: use fewer or smaller ones"
        )


def non_negative(name: str, number: object) -> float:
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {number!r}, but must be a number")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} is {number}, but must be finite and not negative")
    return float(number)
