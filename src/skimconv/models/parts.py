"""Runs a model's own Python code, with captured graphs in place of the submodules that allow it.

Each submodule tries when it is called. One that fails runs its own code, and so its submodules try.
They stay the objects that they were, with their attributes and methods.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.aliasing import has_plain_memory
from skimconv.compiler.capture.operators import tensors_in, written_by
from skimconv.compiler.capture.state import State
from skimconv.compiler.program import Watcher
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.models.captures import KEPT_SIZES
from skimconv.models.sparse.fusing import Fusing
from skimconv.nn.inspection import contents
from skimconv.operands.container import Container

if TYPE_CHECKING:
    from skimconv.models.wrapper import Request, Wrapper

_FEWEST_MULTIPLY_ADDS = 1 << 22  # of a single layer; fewer take less time than a wrapper's call
_MOST_LATE_CAPTURES = 3  # of a part, after the model's first call at a size
_MOST_LATE_CAPTURES_IF_SPARSE = 16
_MOST_NAMED = 6
_OWN_HOOKS = "torch.nn.utils.", "skimconv."  # which only compute a layer's weight


class PartCall(NamedTuple):
    path: str
    wrapper: Wrapper
    request: Request


class _Run(NamedTuple):
    thread: int
    modes: int  # how many dispatch modes the model's code starts under
    late_captures: Counter[str] | None  # None in the first call at a size
    watcher: Watcher | None
    calls: Counter[str]


class Parts:
    def __init__(
        self,
        model: nn.Module,
        wrap: Callable[[nn.Module], Wrapper],
        turns: int,
        note_writes: Callable[[set[torch.UntypedStorage]], None],
        exact: bool,
    ) -> None:
        """A module that one call reaches several times gets a wrapper for each of `turns`."""
        self._model, self._wrap, self._turns, self._note_writes = model, wrap, turns, note_writes
        self.wrappers: dict[tuple[str, int], Wrapper] = {}
        self.watched: list[PartCall] = []  # in the latest call, if that had a watcher
        self._failures: dict[str, str] = {}  # of those that were called; empty if captured
        self._sizes: Cache[Hashable, Counter[str]] = Cache(KEPT_SIZES)
        self._written: set[torch.UntypedStorage] = set()
        self.sparse = Fusing(model, self._written, exact)
        self._run: _Run | None = None
        self._has_any = False
        for path, module in model.named_modules():
            if path and any(map(_has_weights, module.modules())):
                vars(module)[private.CALL_OVERRIDE] = _Call(self._call, path, module)
                self._has_any = True

    @contextlib.contextmanager
    def in_place(self, size: Hashable, watcher: Watcher | None) -> Iterator[None]:
        """While the model is called, by this thread. All sparse inputs count as one size."""
        late, self.watched = self._sizes.get(None if self.sparse.is_used else size), []
        is_noting = late is None and self._has_any
        with contextlib.ExitStack() as stack:
            if is_noting:
                stack.enter_context(_Writes(self._model, self._note).active())
            thread = threading.get_ident()
            self._run = _Run(thread, private.dispatch_modes(), late, watcher, Counter())
            try:
                with self.sparse.running(own_modes=is_noting):
                    yield
            finally:
                self._run = None
        self._sizes.put(None if self.sparse.is_used else size, late or Counter())

    def summary(self) -> str:
        """What has been captured and what has not; empty if nothing has."""
        captured = [path for path, failure in self._failures.items() if not failure]
        left = [f"{path} ({failure})" for path, failure in self._failures.items() if failure]
        if not captured:
            return ""
        return f"Captured: {_listed(captured)}. Left to PyTorch: {_listed(['its own code', *left])}"

    def _note(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._written:
            self._written.add(storage)
            self._note_writes({storage})
            for wrapper in self.wrappers.values():
                wrapper._captures.note_writes({storage})

    @private.eager
    def _call(self, path: str, module: nn.Module, positional: Any, named: dict[str, Any]) -> Any:
        run, answer = self._run, None
        is_possible = run and _is_plain_call(run) and not self._is_sparse(positional)
        if run and is_possible and _is_worth_it(module, positional, named):
            is_noting = run.late_captures is None
            self._run = None  # capturing calls modules too
            try:
                unnoted = private.without_newest_mode if is_noting else contextlib.nullcontext
                with self.sparse.paused(), unnoted():
                    answer = self._answer(run, path, module, positional, named)
            finally:
                self._run = run
        return answer[0] if answer else private.own_call_of(module)(*positional, **named)

    def _is_sparse(self, positional: Any) -> bool:
        """In a sparse model a matrix holds features, whose number of rows keeps changing."""
        is_matrix = any(isinstance(x, Tensor) and x.ndim == 2 for x in positional[:1])
        return (self.sparse.is_used and is_matrix) or any(
            isinstance(each, Container) for each in positional
        )

    def _answer(
        self, run: _Run, path: str, module: nn.Module, positional: Any, named: dict[str, Any]
    ) -> tuple[Any] | None:
        key, late = (path, min(run.calls[path], self._turns - 1)), run.late_captures or Counter()
        run.calls[path] += 1
        if key not in self.wrappers:
            if failure := self._failures.get(path) or ties(module):
                self._failures[path] = failure
                return None
            self.wrappers[key] = self._wrap(module)
            self.wrappers[key]._captures.note_writes(self._written)
        wrapper = self.wrappers[key]
        attempts = wrapper._captures.attempts
        most = _MOST_LATE_CAPTURES_IF_SPARSE if self.sparse.is_used else _MOST_LATE_CAPTURES
        request = wrapper._request(positional, named, late[path] < most)
        if run.late_captures is not None:
            run.late_captures[path] += wrapper._captures.attempts - attempts
        self._failures[path] = request.outcome.failure
        if request.capture is None:
            return None
        if run.watcher is not None:
            self.watched.append(PartCall(path, wrapper, request))
        return (wrapper._answer_as_part(request._replace(watcher=run.watcher)),)


class _Call:
    """Stands in for a module's call, but not for that of its copies."""

    def __init__(self, call: Callable[..., Any], path: str, module: nn.Module) -> None:
        self._call = functools.partial(call, path, module)
        self._module = module

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return private.own_call_of(self._module)(*positional, **named)
        return self._call(positional, named)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


class _Writes(private.OpenDispatchMode):
    """Tells which of a model's own tensors its code writes to."""

    def __init__(self, model: nn.Module, note: Callable[[torch.UntypedStorage], None]) -> None:
        super().__init__()
        self._own, self._note = {storage for _, storage in State(model).storages()}, note

    def __torch_dispatch__(
        self, target: Any, types: Any, positional: Sequence[Any] = (), named: Any = None
    ) -> Any:
        for x in written_by(target, positional, named or {}) if private.has_schema(target) else ():
            if has_plain_memory(x) and x.untyped_storage() in self._own:
                self._note(x.untyped_storage())
        return target(*positional, **named or {})


def _is_plain_call(run: _Run) -> bool:
    """The model's code may have started a thread, or something that must see every operation."""
    is_watched = private.dispatch_modes() != run.modes or private.has_transforms()
    return run.thread == threading.get_ident() and not (is_watched or torch.is_grad_enabled())


def _has_weights(module: nn.Module) -> bool:
    weights = [each for each in private.parameters_of(module).values() if each is not None]
    is_ours = type(module).__module__.startswith("skimconv.nn")
    return any(is_ours or each.ndim > 1 for each in weights)


def _is_worth_it(module: nn.Module, positional: Any, named: dict[str, Any]) -> bool:
    inputs = tensors_in(positional, named)
    if not inputs or private.children_of(module):
        return bool(positional or named)
    x, weights = inputs[0], sum(each.numel() for each in module.parameters())
    if x.ndim < 2 or isinstance(module, nn.Embedding):
        return False
    channels = x.shape[-1 if isinstance(module, nn.Linear) else 1]
    return weights * x.numel() >= _FEWEST_MULTIPLY_ADDS * channels


def ties(part: nn.Module) -> str:
    """Through what it could trade values with the code around it, unseen; empty if nothing."""
    modules = set(part.modules())
    for module in modules:
        hooks = private.forward_pre_hooks_of(module), private.forward_hooks_of(module)
        for hook in (each for table in hooks for each in table.values()):
            if not type(hook).__module__.startswith(_OWN_HOOKS):
                return "it has hooks"
        for held in (each for value in vars(module).values() for each in _closed_over(value)):
            is_other = isinstance(held, nn.Module) and held not in modules
            if is_other or isinstance(held, (list, dict, set, Tensor)):
                return "a function of it refers to state outside"
    return ""


def _closed_over(value: object) -> list[object]:
    if isinstance(value, MethodType):
        return [value.__self__, *_closed_over(value.__func__)]
    if isinstance(value, functools.partial):
        return [*_closed_over(value.func), *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        cells = (each for cell in value.__closure__ or () for each in contents(cell))
        return [*cells, *(value.__defaults__ or ())]
    return []


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
