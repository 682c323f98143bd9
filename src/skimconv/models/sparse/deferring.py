"""Gives a sparse convolution's kernel the norm, sum and activation that follow it.

A function mode sees the model's every call of PyTorch's. In a layer's first call it only learns how
many steps follow. From then on the layer returns a `Promise`, and the last step computes them all.
If the model departs from that, its promises are kept before anything can read or change floats.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from skimconv.compiler.capture.operators import tensors_in
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.models.sparse.chain import Chain, Compute, Length
from skimconv.models.sparse.steps import Activate, Reading, Residual, readings

_FACTS = "shape dtype device layout ndim is_cpu is_cuda is_meta is_nested requires_grad"
_QUESTIONS = "dim size numel __len__ is_floating_point is_complex is_contiguous"
_BLIND = {getattr(Tensor, name).__get__ for name in _FACTS.split()}
_BLIND |= {getattr(Tensor, name) for name in _QUESTIONS.split()}
_FRESH = {Tensor.new_empty, Tensor.new_zeros}
# A shortcut's layers, which change no operand. The other branch may go on waiting for its sum.
_PURE = {F.linear, torch.matmul, Tensor.matmul, Tensor.mm, Tensor.reshape, Tensor.T.__get__}  # type: ignore[attr-defined]
# Writes through these leave no sign on a tensor.
_EXPOSING = {Tensor.data.__get__, Tensor.numpy, Tensor.data_ptr}  # type: ignore[attr-defined]
_MOST_LAYERS = 4096


class Deferring(TorchFunctionMode):
    """It joins the stack only once a sparse layer has run, so other models pay nothing."""

    def __init__(self, exact: bool, note_exposed: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._exact, self._note_exposed, self._is_active = exact, note_exposed, False
        self._lengths: Cache[Hashable, Length] = Cache(_MOST_LAYERS)
        self._calls = Counter[Hashable]()  # of each layer, in this call of the model
        self._chains: list[Chain] = []

    def activate(self) -> bool:
        """It cannot start inside another mode, which would end before it."""
        if not self._is_active and not private.function_modes():
            self._is_active = True
            self.__enter__()  # type: ignore[no-untyped-call]
        return self._is_active

    def convolve(
        self, layer: Hashable, x: Tensor, shape: Sequence[int], compute: Compute
    ) -> Tensor:
        if not self.activate():
            return compute(())
        self._calls[layer] += 1
        chain = Chain(self._lengths.obtain((layer, self._calls[layer]), Length), x, shape, compute)
        for done in [each for each in self._chains if not each.is_open]:
            done.close()
            self._chains.remove(done)
        self._chains.append(chain)
        return chain.start()

    def read(self, *tensors: Tensor) -> None:
        for chain in self._chains:
            for x in tensors:
                chain.read(x)

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        self._calls.clear()
        try:
            yield
        finally:
            self.finish()

    def finish(self) -> None:
        try:
            with private.without_function_modes():
                self._close_all()
        finally:
            if self._is_active and private.function_modes() == 1:
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._is_active = self._is_active and private.function_modes() > 0

    def _close_all(self) -> None:
        chains, self._chains = self._chains, []
        for chain in chains:
            chain.close()

    def __torch_function__(
        self, function: Any, types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        if is_dynamo_compiling() or function in _BLIND:
            return function(*positional, **named or {})
        if function in _EXPOSING:
            self._note_exposed(positional[0])
        if self._chains:
            if not all(issubclass(each, Tensor) for each in types):
                return NotImplemented  # a `SparseTensor` then calls again, with its features
            if (result := self._intercepted(function, positional, named or {})) is not None:
                return result
        return function(*positional, **named or {})

    @private.eager
    def _intercepted(self, function: Any, positional: Any, named: dict[str, Any]) -> Any:
        """None if the call may now go ahead."""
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
            self.read(*tensors)
        elif not tensors or any(x.is_floating_point() for x in tensors):
            self._close_all()
        return None

    def _extended(self, reading: Reading) -> Tensor | None:
        x, step, is_in_place = reading
        is_inexact = isinstance(step, Activate) and not step.activation.is_exact
        if torch.is_grad_enabled() or (self._exact and is_inexact):
            return None
        chain = next((each for each in self._chains if each.takes(x, step)), None)
        if chain is not None and isinstance(step, Residual):
            self.read(step.other)
            chain = chain if step.is_readable and chain.takes(x, step) else None
        return None if chain is None else chain.extended(x, step, is_in_place)
