"""The captured graphs of one module, by the calls that they serve."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from skimconv.backends import backend
from skimconv.compiler.capture import (
    CaptureError,
    ReadsDataError,
    RefusedInputsError,
    SparseLayerError,
)
from skimconv.compiler.capture.checking import accepts, check, fill_caches
from skimconv.compiler.capture.lowering import lower
from skimconv.compiler.capture.state import State
from skimconv.compiler.capture.tracing import Manner, Trace, still_holds, trace
from skimconv.compiler.graph import Graph
from skimconv.compiler.named_inputs import advice_for
from skimconv.compiler.saving.calls import Call
from skimconv.compiler.saving.model import SavedModel, SavedModelError
from skimconv.compiler.store import Store
from skimconv.compiler.structure import Structure, precision_of
from skimconv.core import private
from skimconv.core.cache import Cache, lazy
from skimconv.core.collector import without_collections
from skimconv.nn.pruning import generator_states
from skimconv.select import Selector

KEPT_SIZES = 80  # a full cache forgets an eighth at once, which must leave 64
_KEPT_LAYOUTS = 16  # of each size
_MOST_CHANGES = 2  # to a module between calls, each of which costs its captures


@dataclass(eq=False)
class Capture:
    trace: Trace
    graph: Graph
    store: Store
    seconds: float = 0.0
    programs: dict[Hashable, Any] = field(default_factory=dict)
    first_calls: dict[Selector, float] = field(default_factory=dict)  # their seconds

    @lazy
    def stand_ins(self) -> list[Tensor]:
        """An empty tensor on each device that the graph uses."""
        values = *self.graph.inputs, *(node.output for node in self.graph.nodes)
        return [torch.empty(0, device=each) for each in {v.device for v in values} - {None}]

    @lazy
    def gpus(self) -> list[torch.device]:
        return gpus_of(self.stand_ins)


class Outcome(NamedTuple):
    """Of trying to capture one call."""

    capture: Capture | None = None
    strides: tuple[tuple[int, ...], ...] = ()  # of the model's own results
    failure: str = ""
    is_refused: bool = False  # by the model itself


def gpus_of(tensors: list[Tensor]) -> list[torch.device]:
    return [*{x.device: None for x in tensors if x.is_cuda}]


def size_of(inputs: list[Tensor], arguments: Structure) -> tuple[Hashable, ...]:
    """What calls must share to share a capture."""
    if arguments.foreign is not None:
        return None, arguments.foreign
    return precision_of(inputs), arguments, *[(x.shape, x.dtype, x.device) for x in inputs]


class Captures:
    def __init__(
        self,
        model: nn.Module,
        store: Store,
        before_freeing: Callable[[], None],
        *,
        is_part: bool,
        tries_every_size: bool,
    ) -> None:
        self._model, self.store, self._before_freeing = model, store, before_freeing
        self._is_part = is_part
        self._tries_every_size = tries_every_size or isinstance(model, SavedModel)
        self._sizes: Cache[Hashable, Cache[Hashable, Outcome]] = Cache(KEPT_SIZES, before_freeing)
        # By the kind of call, whatever its sizes:
        self._failures: Cache[Hashable, str] = Cache(KEPT_SIZES)
        self._successes: Cache[Hashable, bool] = Cache(KEPT_SIZES)  # worth a try at any size
        self._manners: Cache[Hashable, Manner] = Cache(KEPT_SIZES)  # for the next size
        self._general: Cache[Hashable, Trace] = Cache(KEPT_SIZES)  # that serve every size
        self._checked: Cache[Hashable, bool] = Cache(KEPT_SIZES)  # by the operations in order
        self._latest: dict[Hashable, tuple[Trace, Structure]] = {}  # by precision
        self._state = State(model) if is_part else None
        self._changes, self._final_failure = 0, ""
        self.attempts, self.failure = 0, ""  # of the latest call that the model itself answered

    def __iter__(self) -> Iterator[Capture]:
        outcomes = (each for layouts in self._sizes.values() for each in layouts.values())
        return (each.capture for each in outcomes if each.capture)

    def traces(self) -> list[tuple[Call, Trace]]:
        """One for each kind of call that has been captured; the layout makes no difference."""
        general, found = {each.graph for each in self._general.values()}, dict[Call, Trace]()
        for size, layouts in self._sizes.items():
            precision, arguments, *inputs = cast("Any", size)
            call = Call.of(precision, arguments, [x[1] for x in inputs], [x[0] for x in inputs])
            for traced in (each.capture.trace for each in layouts.values() if each.capture):
                if not any(each.serves(call) for each in found):
                    found[call._replace(is_general=traced.graph in general)] = traced
        return [*found.items()]

    def find(
        self, size: tuple[Hashable, ...], inputs: list[Tensor], arguments: Structure, may_try: bool
    ) -> Outcome:
        found = self._find(size, inputs, arguments, may_try)
        if found.capture is None and isinstance(self._model, SavedModel):  # no code can take over
            if kind := arguments.foreign:
                raise ValueError(f"a saved model cannot take a {kind}{advice_for(kind)}")
            raise ValueError(found.failure)
        return found

    def _find(
        self, size: tuple[Hashable, ...], inputs: list[Tensor], arguments: Structure, may_try: bool
    ) -> Outcome:
        if arguments.foreign is not None:
            return Outcome(failure=f"it is given a {arguments.foreign}")
        if self._state is not None and self._sizes and not self._final_failure:
            self._follow_changes(self._state)
        if self._final_failure:
            return Outcome(failure=self._final_failure)
        layouts, strides = self._sizes.get(size), tuple(map(Tensor.stride, inputs))
        if layouts is not None and layouts is not next(reversed(self._sizes.values())):
            self._sizes.put(size, layouts)
        if layouts is not None and (found := layouts.get(strides)):
            return found
        kind = *size[:2], *map(_kind_of, inputs)
        if kind in self._failures or not may_try:
            return Outcome(failure=self._failures.get(kind, "its sizes depend on the data"))
        layouts = layouts or Cache(_KEPT_LAYOUTS, self._before_freeing)
        found = self._attempt(kind, layouts, inputs, arguments)
        if found.is_refused:
            return found
        if found.capture or self._tries_every_size or kind in self._successes:
            self._successes.put(kind, True)
            self._sizes.put(size, layouts).put(strides, found)
        else:
            self._failures.put(kind, found.failure)
        return found

    def expect_changes(self) -> None:
        """The model's own code is about to run, and may change what the captures rest on."""
        if self._state is None and self._sizes:
            self._state = State(self._model)

    def note_writes(self, storages: Set[torch.UntypedStorage]) -> None:
        """Some writes, those through `data` for one, leave no sign on a tensor."""
        for path, storage in State(self._model).storages() if storages else ():
            if storage in storages:
                self._give_up(f"the model writes to its attribute {path}")

    def _follow_changes(self, before: State) -> None:
        if before.is_untouched():
            return
        self._state = State(self._model)
        if (path := before.difference(self._state)) is not None:
            self._changes += 1
            is_final = self._changes >= _MOST_CHANGES
            self._give_up(f"its attribute {path} changes between calls" if is_final else "")

    def _give_up(self, for_good: str) -> None:
        self._before_freeing()
        self._sizes.clear()
        self._general.clear()
        self._latest.clear()
        # The last one knows constants by identity, and some have changed.
        self.store = Store(self._before_freeing)
        self._final_failure = self._final_failure or for_good

    def _attempt(
        self,
        kind: Hashable,
        layouts: Cache[Hashable, Outcome],
        inputs: list[Tensor],
        arguments: Structure,
    ) -> Outcome:
        started, self.attempts = time.perf_counter(), self.attempts + 1
        try:
            with torch.inference_mode(False), torch.no_grad(), without_collections():
                with backend("torch"):
                    traced = self._checked_trace(kind, inputs, arguments)
                others = (each.capture for each in layouts.values() if each.capture)
                capture = next((each for each in others if each.trace.is_same(traced)), None)
                with private.without_autocast():
                    capture = capture or Capture(traced, lower(traced, self.store), self.store)
        except Exception as error:  # noqa: BLE001  (the model's code may raise anything)
            return Outcome(failure=_reason(error), is_refused=isinstance(error, RefusedInputsError))
        if self._state is not None:
            self._state = State(self._model)
        capture.seconds += time.perf_counter() - started
        return Outcome(capture, tuple(traced.strides))

    def _checked_trace(self, kind: Hashable, inputs: list[Tensor], arguments: Structure) -> Trace:
        if isinstance(self._model, SavedModel):
            return self._model.traced(inputs, arguments)
        if (general := self._general.get(kind)) is not None:
            with contextlib.suppress(Exception):  # the model then raises its own
                return general.resized(inputs)
        draws = generator_states()
        try:
            traced = self._trace(kind, inputs, arguments)
        except CaptureError:
            raise
        except Exception as error:
            if accepts(self._model, inputs, arguments):
                raise
            if self._is_part or all(x.is_contiguous() for x in inputs):
                raise RefusedInputsError(f"it raises {error!r}") from error
            # A `view` refuses some layouts, which a wrapper still takes.
            return self._checked_trace(kind, [x.contiguous() for x in inputs], arguments)
        operations = tuple(node.target for node in traced.graph.nodes)
        if operations not in self._checked or draws != generator_states():
            check(traced, self._model, inputs, arguments)
            self._checked.put(operations, True)
        if traced.fills_cache:  # so that the next size finds it as the model's own would
            fill_caches(traced, self._model, inputs, arguments)
            # What one size leaves behind may change others, as the greatest length so far would.
            latest = self._latest.get(precision_of(inputs))
            if latest is not None and not still_holds(*latest, self._model):
                self._give_up("")
        self._latest[precision_of(inputs)] = traced, arguments
        if traced.is_general and draws == generator_states():
            self._general.put(kind, traced)
        return traced

    def _trace(self, kind: Hashable, inputs: list[Tensor], arguments: Structure) -> Trace:
        if (manner := self._manners.get(kind)) is not None:
            with contextlib.suppress(Exception):
                return trace(self._model, inputs, arguments, manner)
        manner = Manner(self._is_part)
        try:
            traced = trace(self._model, inputs, arguments, manner)
        except ReadsDataError as error:
            # Some libraries look at values, such as a mask's, unless they are being exported.
            manner = manner._replace(claims_to_export=True)
            try:
                traced = trace(self._model, inputs, arguments, manner)
            except SparseLayerError:
                raise
            except Exception:  # noqa: BLE001
                raise error from None
        self._manners.put(kind, manner._replace(may_sketch=kind not in self._manners))
        return traced


def _kind_of(x: Tensor) -> Hashable:
    return x.ndim, x.dtype, x.device, x.is_contiguous(), x.numel() == 0


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, CaptureError | SavedModelError) else f"{type(error).__name__}: "
    return f"{kind}{str(error).strip()}".partition("\n")[0]
