"""A result that is yet to be computed, and that then becomes an ordinary tensor."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.models.sparse.steps import Residual, Step

Compute: TypeAlias = Callable[[Tensor, Sequence[Step]], Tensor]


class Convolution:
    """One that has been put off. It holds its promises weakly: dropped ones cost nothing."""

    def __init__(self, x: Tensor, compute: Compute, compute_all: Callable[[], None]) -> None:
        self._work: tuple[Tensor, Compute] | None = (x, compute)
        self._promises: list[weakref.ref[Promise]] = []
        self.compute_all = compute_all
        self.takes_steps = True  # until another depends on it, so that there is no cycle
        depend_on(x)

    def promise(self, shape: Sequence[int], dtype: torch.dtype, steps: tuple[Step, ...]) -> Promise:
        y: Promise = private.tensor_without_memory(Promise, shape, dtype=dtype, device="cpu")
        y.convolution, y.steps = self, steps
        self._promises.append(weakref.ref(y))
        return y

    def compute(self) -> None:
        """After those that it needs, of which there may be too many for recursion."""
        stack: list[Convolution] = [self]
        while stack:
            if needed := stack[-1]._needed():
                stack += needed
            else:
                stack.pop()._compute_own()

    def keep_promises(self) -> None:
        self.compute()
        held, self._promises = self._held(), []
        for y in held:
            # One that C++ or a weak reference holds stays as it is, and passes operators on.
            with contextlib.suppress(RuntimeError):
                torch.utils.swap_tensors(y, y.result.detach())

    def _held(self) -> list[Promise]:
        return [y for each in self._promises if (y := each()) is not None]

    def _needed(self) -> list[Convolution]:
        if self._work is None or not (held := self._held()):
            return []
        others = [step.other for y in held for step in y.steps if isinstance(step, Residual)]
        sources = [x.convolution for x in (*others, self._work[0]) if type(x) is Promise]
        return [each for each in sources if each._work is not None]

    def _compute_own(self) -> None:
        """The kernel takes in the steps that all held promises share, and PyTorch the rest."""
        if self._work is not None and (held := self._held()):
            (x, compute), shared = self._work, 0
            first = min((y.steps for y in held), key=len)
            while shared < len(first) and all(y.steps[shared] is first[shared] for y in held):
                shared += 1
            computed = compute(plain(x), [*map(_with_values, first[:shared])])
            for y in held:
                y.result = computed
                for step in y.steps[shared:]:
                    y.result = _with_values(step).alone(y.result)
                y.steps = ()
        self._work, self.takes_steps = None, False


class Promise(Tensor):
    """It has no memory. TorchScript and other threads, which no function mode sees, end up here."""

    convolution: Convolution
    steps: tuple[Step, ...]
    result: Tensor

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, target: Any, types: Any, positional: Sequence[Any] = (), named: Any = None
    ) -> Any:
        def computed(y: Promise) -> Tensor:
            with private.without_function_modes():
                y.convolution.compute_all()  # since the operator may write to it
            return y.result

        positional, named = private.tree_map_only(cls, computed, (positional, named or {}))
        return target(*positional, **named)


def depend_on(x: Tensor) -> None:
    if type(x) is Promise:
        x.convolution.takes_steps = False


def plain(x: Tensor) -> Tensor:
    """Once it has been computed."""
    return x.result if type(x) is Promise else x


def _with_values(step: Step) -> Step:
    return Residual(plain(step.other)) if isinstance(step, Residual) else step
