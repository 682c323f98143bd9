"""Spares a model that cannot be captured whole its own code, while nothing it reads changes."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.state import State
from skimconv.compiler.structure import Structure, is_ordinary, split
from skimconv.models.parts import ties
from skimconv.nn.pruning import generator_states

_TRUSTED = "torch", "skimconv"  # and Python's own, whose globals are caches
# Through these, code sees or changes the world outside the process.
_WORLDLY = {"time", "datetime", "os", "posix", "nt", "io", "_io", "_socket", "queue", "logging"}


def _draws() -> object:
    return generator_states(), torch.get_rng_state().numpy().tobytes()


class _Reads:
    """The variables outside a model that the functions of one call name."""

    def __init__(self) -> None:
        self._namespaces: dict[CodeType, list[Any]] = {}
        self.is_worldly = False

    def note(self, frame: FrameType, event: str, function: Any) -> None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _TRUSTED or (package in sys.stdlib_module_names and package not in _WORLDLY):
            return
        if event == "c_call":
            owner = function.__module__ or function.__qualname__.partition(".")[0]
            self.is_worldly |= owner in _WORLDLY or function is print
        elif event == "call" and frame.f_code not in self._namespaces:
            self.is_worldly |= package in _WORLDLY or self._closes_over_data(frame)
            own = frame.f_locals.get("self")
            classes = [] if own is None else [vars(each) for each in type(own).__mro__]
            self._namespaces[frame.f_code] = [frame.f_globals, *classes]

    def _closes_over_data(self, frame: FrameType) -> bool:
        """Of an earlier call, whose variables cannot be watched."""
        code = frame.f_code
        has_data = not all(callable(frame.f_locals.get(name)) for name in code.co_freevars)
        return has_data and not any(code in outer.co_consts for outer in self._namespaces)

    def places(self) -> list[tuple[Any, str]]:
        found: dict[object, tuple[Any, str]] = {}
        for code, namespaces in self._namespaces.items():
            named = (namespaces[0].get(name) for name in code.co_names)
            inner = [each for each in named if isinstance(each, ModuleType | type)]
            inner = [
                e
                for e in inner
                if getattr(e, "__module__", e.__name__).partition(".")[0] not in _TRUSTED
            ]
            for namespace in (*namespaces, *map(vars, inner)):
                found |= {
                    (id(namespace), n): (namespace, n) for n in code.co_names if n in namespace
                }
        return [*found.values()]


class _Kept(NamedTuple):
    tensors: list[Tensor]
    structure: Structure
    places: list[tuple[Any, str]]
    values: list[object]
    contents: State

    @classmethod
    def of(
        cls, tensors: list[Tensor], structure: Structure, places: list[tuple[Any, str]]
    ) -> "_Kept":
        values, holder = [namespace[name] for namespace, name in places], nn.Module()
        vars(holder).update((str(number), each) for number, each in enumerate(values))
        return cls([each.clone() for each in tensors], structure, places, values, State(holder))

    def still_holds(self) -> bool:
        pairs = zip(self.places, self.values, strict=True)
        is_same = all(namespace.get(name) is value for (namespace, name), value in pairs)
        return is_same and self.contents.is_untouched()


class Repeats:
    """The code is trusted once it has twice given the same, and changed nothing in sight."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: _Kept | None = None
        self._is_trusted = self._is_hopeless = False

    def forget(self) -> None:
        self._kept, self._is_trusted = None, False

    def result(self, run: Callable[[], Any]) -> Any:
        """For the same inputs as in every call since `forget`."""
        if self._kept is not None and not self._kept.still_holds():
            self.forget()
        if (kept := self._kept) is not None and self._is_trusted:
            return kept.structure.filled([each.clone() for each in kept.tensors])
        if self._is_hopeless or sys.getprofile() is not None:
            return run()
        state, draws, reads = State(self._model), _draws(), _Reads()
        try:
            sys.setprofile(reads.note if kept is None else None)
            tensors, structure = split(result := run())
        finally:
            sys.setprofile(None)
        is_plain = structure.foreign is None and all(is_ordinary(y) and y.is_cpu for y in tensors)
        is_pure = state.difference(State(self._model)) is None and draws == _draws()
        if not (is_plain and is_pure) or reads.is_worldly or ties(self._model):
            self._is_hopeless = True
        elif kept is None:
            self._kept = _Kept.of(tensors, structure, reads.places())
        else:
            is_same = kept.still_holds() and structure.is_same(kept.structure)
            self._is_trusted = is_same and all(map(torch.equal, tensors, kept.tensors))
            self._is_hopeless = not self._is_trusted
        return result
