"""A pruned weight in a `state_dict`. Every later release must read this; see docs/convert.md.

Positions are stored as the gaps between them, seven bits to a byte, so a non-zero costs about one
byte at ordinary densities and at most nine in the largest kernel.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skimconv.core.checks import check_storage, check_strided
from skimconv.operands.pattern import Pattern, checked_shape
from skimconv.operands.pruned import PrunedWeight

FORMAT_VERSION = 1
VERSION, VALUES = "weight_format_version", "weight_values"
_SHAPE, _GAPS, CHECKSUM = "weight_shape", "weight_gaps", "weight_checksum"
PATTERN_KEYS = (VERSION, _SHAPE, _GAPS, CHECKSUM)

_BITS, _MORE, _MOST_BYTES = 7, 0x80, 9
_Bytes: TypeAlias = NDArray[np.uint8]


class StateError(ValueError, RuntimeError):
    """Bad input, and also the kind of error that callers of `load_state_dict` catch."""


def holds_pruned(state: Mapping[str, Any], prefix: str) -> bool:
    return any(prefix + name in state for name in (VALUES, *PATTERN_KEYS))


def encode_pattern(shape: tuple[int, ...], positions: Tensor) -> dict[str, Tensor]:
    """The entries beside the values. `positions` ascend."""
    gaps = _to_bytes(np.diff(positions.numpy(force=True), prepend=-1) - 1)
    numbers = {VERSION: FORMAT_VERSION, _SHAPE: shape, CHECKSUM: _checksum(shape, gaps)}
    entries = {name: np.array(value, np.int64) for name, value in numbers.items()}
    return {name: torch.from_numpy(each) for name, each in (entries | {_GAPS: gaps}).items()}


def decode(state: Mapping[str, Any], prefix: str) -> PrunedWeight:
    """The weight under `prefix`, on the CPU."""
    pattern = decode_pattern(state, prefix)
    with naming(prefix):
        starts = f"{prefix}{VALUES}_", f"{prefix}parametrizations.{VALUES}."
        if prefix + VALUES not in state and any(key.startswith(starts) for key in state):
            raise ValueError(
                f"{VALUES} is missing: a hook or a parametrization computed it, so the state "
                "loads only into a pruned layer that has the same"
            )
        return PrunedWeight(pattern, _entry(state, prefix, VALUES, None, 1))


def decode_pattern(state: Mapping[str, Any], prefix: str) -> Pattern:
    with naming(prefix):
        return _decode_pattern(state, prefix)


@contextlib.contextmanager
def naming(prefix: str) -> Iterator[None]:
    """Errors then say which layer's state is at fault."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise StateError(f'cannot load the pruned weight "{prefix}weight": {error}') from None


def _entry(
    state: Mapping[str, Any], prefix: str, name: str, dtype: torch.dtype | None, ndim: int
) -> Tensor:
    if prefix + name not in state:
        raise ValueError(f"{name} is missing")
    found: Tensor = state[prefix + name]
    check_strided(name, found)
    check_storage(name, found)
    if found.ndim != ndim or dtype not in (None, found.dtype) or found.is_meta:
        raise ValueError(
            f"{name} is {found.dtype} of shape {list(found.shape)} on {found.device}, but "
            f"must hold {dtype or 'floating-point'} data with {ndim} axes"
        )
    return found.detach().cpu()


def _decode_pattern(state: Mapping[str, Any], prefix: str) -> Pattern:
    entry = functools.partial(_entry, state, prefix)
    version = int(entry(VERSION, torch.int64, 0))
    if version != FORMAT_VERSION:
        advice = "upgrade skimconv to read a newer one" if version > FORMAT_VERSION else "damaged"
        raise ValueError(
            f"{VERSION} is {version}, but this release reads version {FORMAT_VERSION} ({advice})"
        )
    shape = checked_shape(entry(_SHAPE, torch.int64, 1).tolist())
    gaps = entry(_GAPS, torch.uint8, 1).contiguous().numpy()
    stored, computed = int(entry(CHECKSUM, torch.int64, 0)), _checksum(shape, gaps)
    if stored != computed:
        raise ValueError(
            f"{CHECKSUM} is {stored}, but {_SHAPE} and {_GAPS} give {computed}: it is damaged"
        )
    # Unsigned, so that no sum can wrap around before one has left the shape.
    ends = np.cumsum(_from_bytes(gaps) + np.uint64(1))
    if int(ends.max(initial=0)) > math.prod(shape):
        raise ValueError(f"{_GAPS} leads outside the shape {list(shape)}")
    return Pattern(shape, torch.from_numpy(ends.astype(np.int64) - 1))


def _checksum(shape: tuple[int, ...], gaps: _Bytes) -> int:
    return zlib.crc32(np.array(shape, "<i8").tobytes() + gaps.tobytes())


def _to_bytes(numbers: NDArray[np.int64]) -> _Bytes:
    """Unsigned LEB128: low bits first, and the top bit set in all bytes but a number's last."""
    lengths = 1 + np.searchsorted(1 << _BITS * np.arange(1, _MOST_BYTES), numbers, side="right")
    rest = np.repeat(numbers, lengths) >> _BITS * _places(lengths)
    return np.where(rest < _MORE, rest, rest % _MORE + _MORE).astype(np.uint8)


def _from_bytes(data: _Bytes) -> NDArray[np.uint64]:
    stops = np.flatnonzero(data < _MORE) + 1
    lengths = np.diff(stops, prepend=0)
    if lengths.sum() != len(data) or lengths.max(initial=0) > _MOST_BYTES:
        raise ValueError(f"{_GAPS} has a number that is cut off or longer than {_MOST_BYTES} bytes")
    parts = (data % _MORE).astype(np.int64) << _BITS * _places(lengths)
    return np.add.reduceat(parts, stops - lengths).astype(np.uint64)


def _places(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each byte's place within its number."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
