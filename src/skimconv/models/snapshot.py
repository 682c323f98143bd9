"""A module that owns a copy of a model, and knows of every change to it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.state import State
from skimconv.core import private
from skimconv.models.lanes import Lanes
from skimconv.nn.copying import independent_copy

S = TypeVar("S", bound="Snapshot")

_OF_EVERY_MODULE = tuple(vars(nn.Module()))


class Snapshot(nn.Module):
    """The copy is no submodule, since whoever held its parameters could change them unseen."""

    _model: nn.Module
    _lock: Lanes
    _settings: tuple[str, ...] = ()  # the attributes that copies and pickles keep

    def _begin(self, state: Mapping[str, Any]) -> None:
        nn.Module.__init__(self)
        vars(self).update(state, training=False, _lock=Lanes())
        self._start()

    def _start(self) -> None:
        """Forget all that has been derived from the model."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """A copy captures the model anew."""
        with self._lock:
            return self._own_state() | {"_model": independent_copy(self._model, with_hooks=True)}

    def _own_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_OF_EVERY_MODULE, *self._settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._begin(state)

    def __deepcopy__(self: S, memo: dict[int, Any]) -> S:
        """Its model is a copy already, and in one of that, closures would point at the first."""
        result = memo[id(self)] = object.__new__(type(self))
        state = self.__getstate__()
        model = state.pop("_model")
        result._begin(copy.deepcopy(state, memo) | {"_model": model})
        return result

    def __getattr__(self, name: str) -> Any:
        """The code around a backbone may ask it for `out_channels`, say. It gets a copy."""
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if not name.startswith("_") and not callable(found := getattr(self._model, name, len)):
            return found.detach().clone() if isinstance(found, Tensor) else copy.deepcopy(found)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Else it would read back a setting that its model never got."""
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(self._model, name):
            raise AttributeError(
                f"{name} is an attribute of the {type(self._model).__name__} that was copied when "
                "it was wrapped: set it on the model, and wrap that again"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return type(self._model).__name__

    def train(self: S, mode: bool = True) -> S:
        """It stays in evaluation mode, as a frozen part of a model that trains."""
        return self

    def _apply(self: S, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> S:
        with self._lock, torch.inference_mode(False):
            self._convert(fn)
        return self

    def _convert(self, fn: Callable[[Tensor], Tensor]) -> None:
        before = State(self._model)
        try:
            private.conversion_of(self._model)(fn)
        finally:
            if before.difference(State(self._model)) is not None:
                self._start()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Copies, under the model's own keys."""
        with self._lock:
            count = len(destination)
            self._model.state_dict(destination=destination, prefix=prefix)
            for key in list(destination)[count:]:
                destination[key] = copy.deepcopy(destination[key])

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if prefix and not own:  # saved when wrappers were no modules, and so had no keys
            return
        assigns = local_metadata.get("assign_to_params_buffers", False)
        with self._changing():
            own = copy.deepcopy(own) if assigns else own
            missing, unexpected = self._model.load_state_dict(own, strict=False, assign=assigns)
        missing_keys += [prefix + key for key in missing]
        unexpected_keys += [prefix + key for key in unexpected]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock, torch.inference_mode(False):
            try:
                yield
            finally:
                self._start()
