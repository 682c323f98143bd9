"""A result that is yet to be computed, and that then becomes an ordinary tensor."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.models.sparse.steps import Step


class Convolution:
    """One that has been put off. It holds its promises weakly: dropped ones cost nothing."""

    def __init__(self, compute: Callable[[Sequence[Step]], Tensor]) -> None:
        self._compute: Callable[[Sequence[Step]], Tensor] | None = compute
        self._promises: list[weakref.ref[Promise]] = []

    @property
    def is_computed(self) -> bool:
        return self._compute is None

    def promise(self, shape: Sequence[int], dtype: torch.dtype, steps: tuple[Step, ...]) -> Promise:
        y: Promise = private.tensor_without_memory(Promise, shape, dtype=dtype, device="cpu")
        y.convolution, y.steps = self, steps
        self._promises.append(weakref.ref(y))
        return y

    def compute(self) -> list[Promise]:
        """Those still held. The kernel takes in the steps that they share, and PyTorch the rest."""
        held = [y for each in self._promises if (y := each()) is not None]
        if held and self._compute is not None:
            first, shared = min((y.steps for y in held), key=len), 0
            while shared < len(first) and all(y.steps[shared] is first[shared] for y in held):
                shared += 1
            computed = self._compute(first[:shared])
            for y in held:
                y.result = computed
                for step in y.steps[shared:]:
                    y.result = step.alone(y.result)
        self._compute = None
        return held

    def keep_promises(self) -> None:
        held = self.compute()
        self._promises.clear()
        for y in held:
            # One that C++ or a weak reference holds stays as it is, and passes operators on.
            with contextlib.suppress(RuntimeError):
                torch.utils.swap_tensors(y, y.result.detach())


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
                y.convolution.compute()
            return y.result

        positional, named = private.tree_map_only(cls, computed, (positional, named or {}))
        return target(*positional, **named)
