"""Wrappers that share one model and its captures, until something could change that model."""

import copy
import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor

from skimconv.compiler.graph import Graph
from skimconv.compiler.instruction import Context
from skimconv.core.problem import Mode
from skimconv.models.captures import Capture
from skimconv.models.wrapper import Request, Wrapper
from skimconv.nn.copying import independent_copy
from skimconv.select import Selector

F = TypeVar("F", bound="Forking")


class Forking(Wrapper):
    """A subclass keeps programs of its own, so forks take turns only to capture and to fuse."""

    def _start(self) -> None:
        super()._start()
        self._is_shared, self._model_lock = False, threading.RLock()

    def _forked(self: F) -> F:
        with self._lock:
            if self._parts is not None:  # the model's own code runs, and may keep state
                return copy.deepcopy(self)
            other = object.__new__(type(self))
            state = {name: copy.copy(each) for name, each in self._own_state().items()}
            other._begin(state | {"_model": self._model})
            self._is_shared = other._is_shared = True
            other._captures, other._model_lock = self._captures, self._model_lock
            return other

    def _own_the_model(self) -> None:
        with self._lock, self._model_lock:
            if self._is_shared:
                vars(self)["_model"] = independent_copy(self._model, with_hooks=True)
                self._start()

    def _convert(self, fn: Callable[[Tensor], Tensor]) -> None:
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        if self._is_shared and all(fn(each) is each for each in tensors):
            return
        self._own_the_model()
        super()._convert(fn)

    def _changing(self) -> AbstractContextManager[None]:  # type: ignore[override]
        self._own_the_model()
        return super()._changing()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock, self._model_lock:
            return super().__getstate__()

    def _request(self, positional: Any, named: dict[str, Any], may_try: bool = True) -> Request:
        with self._model_lock:
            request = super()._request(positional, named, may_try)
        if request.capture is None and self._is_shared and not request.outcome.is_refused:
            self._own_the_model()
            return super()._request(positional, named, may_try)
        return request

    def _fused(self, capture: Capture, selector: Selector, mode: Mode) -> tuple[Graph, Context]:
        with self._model_lock:
            return super()._fused(capture, selector, mode)
