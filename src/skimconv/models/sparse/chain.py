"""A sparse convolution and the steps that follow it, within one call of a model."""

import ctypes
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from skimconv.core.checks import check_storage
from skimconv.models.sparse.promise import Promise, is_owed
from skimconv.models.sparse.steps import ORDER, Residual, Step

Compute: TypeAlias = Callable[[Sequence[Step]], Tensor]


class Length:
    """How many steps a layer waits for. It is learnt in one call, and can then only shrink."""

    steps: int | None = None


class Chain:
    """While it learns, every value is computed at once. Later, all but the last are promises."""

    def __init__(self, length: Length, x: Tensor, shape: Sequence[int], compute: Compute) -> None:
        self._length, self._shape, self._dtype, self._compute = length, shape, x.dtype, compute
        self._is_learning, self._is_inference = (
            length.steps is None,
            torch.is_inference_mode_enabled(),
        )
        self._most = len(ORDER) if length.steps is None else length.steps
        self._values: list[weakref.ref[Tensor] | None] = []  # after no step, one step and so on
        self._steps: list[Step] = []
        self._operands: list[tuple[Tensor, int]] = []  # with their checksums, while it learns
        self._latest_checksum = 0
        self._note(x)

    def start(self) -> Tensor:
        return self._handed_out(self._next_value())

    def takes(self, x: Tensor, step: Step) -> bool:
        if len(self._steps) >= self._most or self._place_of(x) != len(self._steps):
            return False
        if self._steps and ORDER.index(type(step)) <= ORDER.index(type(self._steps[-1])):
            return False
        # Code that no mode sees, in C++ or NumPy, may write between the steps.
        watched = [*self._operands, (x, self._latest_checksum)] if self._is_learning else []
        return step.fits(x) and all(_checksum(each) == before for each, before in watched)

    def extended(self, x: Tensor, step: Step, is_in_place: bool) -> Tensor:
        self._steps.append(step)
        if isinstance(step, Residual):
            self._note(step.other)
        if not is_in_place:
            return self._handed_out(self._next_value())
        self._values[-1] = None
        if self._is_learning:
            x.copy_(self._computed(len(self._steps)))
        elif len(self._steps) == self._most:
            Promise.keep(x, self._computed(self._most))  # type: ignore[arg-type]
        return self._handed_out(x)

    def read(self, x: Tensor) -> None:
        """If it is one of the values, it is needed as it is, now and in later calls."""
        if (place := self._place_of(x)) is not None:
            self._values[place] = None
            self._length.steps = self._most = min(self._most, place)
            if is_owed(x):
                Promise.keep(x, self._computed(place))  # type: ignore[arg-type]

    def close(self) -> None:
        """Before anything that may change an operand. Values that are still held count as read."""
        for x in self._held():
            self.read(x)
        self._length.steps = min(self._most, len(self._steps))

    @property
    def is_open(self) -> bool:
        """Whether what happens to its values still matters."""
        return any(self._is_learning or is_owed(x) for x in self._held())

    def _held(self) -> list[Tensor]:
        return [x for each in self._values if each is not None and (x := each()) is not None]

    def _place_of(self, x: Tensor) -> int | None:
        return next((n for n, each in enumerate(self._values) if each and each() is x), None)

    def _next_value(self) -> Tensor:
        if self._is_learning or len(self._steps) == self._most:
            return self._computed(len(self._steps))
        return Promise.of(self._shape, self._dtype, self.read)

    def _computed(self, steps: int) -> Tensor:
        if self._is_inference == torch.is_inference_mode_enabled():
            return self._compute(self._steps[:steps])
        with torch.inference_mode(self._is_inference), torch.no_grad():
            return self._compute(self._steps[:steps])

    def _handed_out(self, y: Tensor) -> Tensor:
        self._values.append(weakref.ref(y))
        if self._is_learning:
            self._latest_checksum = _checksum(y)
        return y

    def _note(self, operand: Tensor) -> None:
        if self._is_learning:
            self._operands.append((operand, _checksum(operand)))


def _checksum(x: Tensor) -> int:
    """Of its bits, so that NaN equals itself. NumPy would make its storage unfit for reuse."""
    check_storage("features", x)
    x = x.resolve_neg().contiguous()
    return zlib.crc32((ctypes.c_char * x.nbytes).from_address(x.data_ptr())) if x.nbytes else 0
