"""Puts off a sparse convolution until its result is read, and gathers what follows it meanwhile.

The model gets a `Promise`, and a function mode sees its every call of PyTorch's. A norm, sum or
activation of a promise gives another; anything else that could read or change floats first has all
promises kept. So the model's Python also runs in one go, without kernels that empty the caches.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skimconv.compiler.capture.operators import tensors_in
from skimconv.core import private
from skimconv.models.sparse.promise import Compute, Convolution, Promise, depend_on
from skimconv.models.sparse.steps import ORDER, Activate, Reading, Residual, readings

_FACTS = "shape dtype device layout ndim is_cpu is_cuda is_meta is_nested requires_grad"
_QUESTIONS = "dim size numel __len__ is_floating_point is_complex is_contiguous"
_BLIND = {getattr(Tensor, name).__get__ for name in _FACTS.split()}
_BLIND |= {getattr(Tensor, name) for name in _QUESTIONS.split()}
_FRESH = {Tensor.new_empty, Tensor.new_zeros}
# A shortcut's layers, which change no operand. The other branch may go on waiting for its sum.
_PURE = {F.linear, torch.matmul, Tensor.matmul, Tensor.mm, Tensor.reshape, Tensor.T.__get__}  # type: ignore[attr-defined]


class Deferring(TorchFunctionMode):
    """It is on the stack from the first promise until `finish`, so other models pay nothing."""

    def __init__(self, exact: bool) -> None:
        super().__init__()
        self._exact, self._is_active = exact, False
        self.waiting: list[Convolution] = []

    @property
    def is_possible(self) -> bool:
        """It cannot start inside another mode, which would end before it."""
        return self._is_active or not private.function_modes()

    def promise(self, x: Tensor, shape: Sequence[int], compute: Compute) -> Tensor:
        if not self._is_active:
            self.__enter__()  # type: ignore[no-untyped-call]
            self._is_active = True
        self.waiting.append(Convolution(x, compute, self._compute_all))
        return self.waiting[-1].promise(shape, x.dtype, ())

    def keep(self, *operands: object) -> None:
        """Those that are promises get their values, as do all others of the same convolution."""
        for x in operands:
            if type(x) is Promise:
                x.convolution.keep_promises()

    def finish(self) -> None:
        try:
            with private.without_function_modes():
                self._keep_all()
        finally:
            self.waiting.clear()
            if self._is_active and private.function_modes() == 1:
                self._is_active = False
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _keep_all(self) -> None:
        self._compute_all()
        while self.waiting:
            self.waiting.pop().keep_promises()

    def _compute_all(self) -> None:
        for convolution in self.waiting:
            convolution.compute()

    def __torch_function__(
        self, function: Any, types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if not self.waiting or function in _BLIND:
            return function(*positional, **named)
        if not all(issubclass(each, Tensor) for each in types):
            return NotImplemented  # a `SparseTensor` then calls again, with its features
        if function in _FRESH:
            like = torch.empty(0, dtype=positional[0].dtype, device=positional[0].device)
            return function(like, *positional[1:], **named)
        if function is F.dropout and not named["training"] and 0 <= named["p"] <= 1:
            return positional[0]
        ways = readings(function, positional, named)
        for way in ways:
            if (result := self._extended(way)) is not None:
                return result
        tensors = tensors_in(positional, named)
        is_pure = not any(way.is_in_place for way in ways) if ways else function in _PURE
        if is_pure and "out" not in named:
            self.keep(*tensors)
        elif not tensors or any(x.is_floating_point() for x in tensors):
            self._keep_all()
        return function(*positional, **named)

    def _extended(self, reading: Reading) -> Tensor | None:
        x, step, is_in_place = reading
        if type(x) is not Promise or not x.convolution.takes_steps or torch.is_grad_enabled():
            return None
        if x.steps and ORDER.index(type(step)) <= ORDER.index(type(x.steps[-1])):
            return None
        if self._exact and isinstance(step, Activate) and not step.activation.is_exact:
            return None
        convolution, steps = x.convolution, (*x.steps, step)
        if not step.fits(x):
            return None
        if isinstance(step, Residual):
            if getattr(step.other, "convolution", None) is convolution:
                return None
            depend_on(step.other)
        if not is_in_place:
            return convolution.promise(x.shape, x.dtype, steps)
        x.steps = steps
        return x
