"""What `optimize`, `Masked` and `Stream` share: a snapshot of the model and its captured graphs."""

import functools
import inspect
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from skimconv.compiler.apart import Apart
from skimconv.compiler.capture.recording import refuse_if_recording
from skimconv.compiler.fusion import fuse
from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.graphed import Graphed, Graphs, Results
from skimconv.compiler.instruction import Context, Instruction
from skimconv.compiler.named_inputs import NamedInputs
from skimconv.compiler.pieces import in_pieces
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.saving.model import SavedModel
from skimconv.compiler.store import Store
from skimconv.compiler.structure import Structure, is_ordinary, split, split_arguments
from skimconv.core import private
from skimconv.core.checks import check_storage
from skimconv.core.collector import without_collections
from skimconv.core.failure import KernelError
from skimconv.core.problem import Mode
from skimconv.models import outputs
from skimconv.models.captures import Capture, Captures, Outcome, gpus_of, size_of
from skimconv.models.ordering import CallOrder
from skimconv.models.parts import Parts
from skimconv.models.snapshot import Snapshot
from skimconv.nn.copying import independent_copy
from skimconv.select import TORCH, Selector, fall_back, selector_for

W = TypeVar("W", bound="Wrapper")


class Request(NamedTuple):
    """One call. Without a capture it goes to the model itself."""

    inputs: list[Tensor]
    arguments: Structure
    size: Hashable
    outcome: Outcome
    selector: Selector
    watcher: Watcher | None = None
    lane: int = 0

    @property
    def capture(self) -> Capture | None:
        return self.outcome.capture


class Wrapper(Snapshot):
    _settings: tuple[str, ...] = "_exact", "_strict"
    _exact = _strict = False  # for pickles that do not say
    _mode: Mode
    _latest_mode: Mode | None = None
    _turns = 1  # how many wrappers a part gets, if one call of the model reaches it that often
    _store_of_whole: Store | None = None  # set in the wrapper of a part

    def __init__(self, model: nn.Module, *, exact: bool = False, strict: bool = False) -> None:
        for name, flag in ("exact", exact), ("strict", strict):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} is {flag!r}, but must be True or False")
        if isinstance(model, Wrapper) and model._is_loaded and not private.has_forward_hooks(model):
            model = model._model  # which its user has in no other form
        if isinstance(model, Wrapper):
            raise TypeError(
                f"model is a {type(model).__name__}, but must be the model itself: wrappers do "
                "not nest, and each includes what optimize does"
            )
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
        check_is_evaluating(model)
        unwrapped: dict[nn.Module, nn.Module] = {
            each: independent_copy(each._model, with_hooks=True)
            for each in model.modules()
            if isinstance(each, Wrapper) and each._adds_nothing_to(exact)
        }
        model = independent_copy(model, with_hooks=True, replaced=unwrapped)
        self._begin({"_model": model, "_exact": exact, "_strict": strict})

    @classmethod
    def _as_part(cls: type[W], model: nn.Module, exact: bool, store: Store) -> W:
        """For `model` itself, which other code calls and may change."""
        part = object.__new__(cls)
        part._begin({"_model": model, "_exact": exact, "_store_of_whole": store})
        return part

    def _adds_nothing_to(self, exact: bool) -> bool:
        """Whether its model may take its place, inside a model that is being wrapped."""
        is_plain = self._mode is Mode.WHOLE and not private.has_forward_hooks(self)
        return is_plain and exact >= self._exact

    @property
    def _is_loaded(self) -> bool:
        return isinstance(self._model, SavedModel)

    def _start(self) -> None:
        if "_order" in vars(self):
            self._order.before_freeing()
        self._order: CallOrder = CallOrder()
        is_part = self._store_of_whole is not None
        self._captures = Captures(
            self._model,
            self._store_of_whole or Store(self._order.before_freeing),
            self._order.before_freeing,
            is_part=is_part,
            tries_every_size=self._strict,
        )
        self._stores: dict[Hashable, Store] = defaultdict(Store)  # for further arenas
        self._parts: Parts | None = None
        self._has_warned = False
        self._graphs = Graphs(self._order.before_freeing)

    def _call(self, positional: Any, named: dict[str, Any], mask: object, out: object) -> Any:
        refuse_if_recording("it calls another wrapper")
        had_grad, lanes, lane = torch.is_grad_enabled(), self._lock, None
        try:
            private.set_grad_enabled(False)  # in a tenth of the time of `no_grad`
            with lanes.gate:
                request = self._request(positional, named)
                if not self._may_overlap(request):
                    lanes.drain()
                    return self._ordered_answer(request, mask, out)
                lane = lanes.take()
            return self._ordered_answer(request._replace(lane=lane) if lane else request, mask, out)
        except KernelError as error:
            fall_back(error)
        finally:
            if lane is not None:
                lanes.leave(lane)
            private.set_grad_enabled(had_grad)
        with lanes, torch.no_grad():
            return self._ordered_answer(self._request(positional, named), mask, out)

    def _may_overlap(self, request: Request) -> bool:
        """A model's own code may keep state, and a first call packs weights for all the others."""
        capture = request.capture
        is_warm = capture is not None and request.selector in capture.first_calls
        return is_warm and self._mode is not Mode.STREAM and not (capture and capture.gpus)

    def _ordered_answer(self, request: Request, mask: object, out: object) -> Any:
        capture, started = request.capture, time.perf_counter()
        gpus = capture.gpus if capture else gpus_of(request.inputs)
        if capture is None and self._strict and not request.outcome.is_refused:
            raise RuntimeError(
                f"strict is True, but {type(self._model).__name__} cannot be captured whole: "
                f"{request.outcome.failure}"
            )
        streams = self._order.begin(gpus) if gpus else ()
        try:
            if private.is_profiling():
                with torch.profiler.record_function(f"skimconv::{type(self).__name__}"):
                    result = self._uncast_answer(request._replace(watcher=_labelled), mask, out)
            else:
                result = self._uncast_answer(request, mask, out)
        finally:
            self._order.end(streams)
        if capture is not None:
            if gpus and not streams:
                capture.store.pin_arenas()
            capture.first_calls.setdefault(request.selector, time.perf_counter() - started)
        else:  # only now, since inputs that the model refuses count for nothing
            self._captures.failure = request.outcome.failure
            is_fused = self._mode is Mode.WHOLE and self._parts and self._parts.sparse.is_used
            if not (self._has_warned or is_fused):
                self._warn(request.outcome.failure)
        return result

    def _uncast_answer(self, request: Request, mask: object, out: object) -> Any:
        """A graph has autocast's casts among its nodes."""
        if request.capture is None or not private.is_autocasting():
            return self._answer(request, mask, out)
        with private.without_autocast():
            return self._answer(request, mask, out)

    def _answer_as_part(self, request: Request) -> Any:
        """With the model's own strides, on which a `view` in the calling code may rely."""
        try:
            whole = self._ordered_answer(request, None, None)
        except KernelError as error:
            fall_back(error)
            again = self._request(*request.arguments.filled(request.inputs))
            whole = self._ordered_answer(again, None, None)
        results, structure = split(whole)
        pairs = zip(results, request.outcome.strides, strict=True)
        return structure.filled(
            [
                y if y.stride() == to else y.new_empty_strided(y.shape, to).copy_(y)
                for y, to in pairs
            ]
        )

    def _program(self, request: Request, mode: Mode) -> Any:
        """The one that is about to run."""
        vars(self)["_latest_mode"] = mode  # a module's own assignment takes microseconds
        return self._planned_once(request, mode)

    def _planned_once(self, request: Request, mode: Mode) -> Any:
        capture, selector, lane = request.outcome.capture, request.selector, request.lane
        assert capture is not None
        programs, key = self._programs_of(capture), (selector, mode, lane)
        if key not in programs:
            with torch.inference_mode(False), without_collections():
                graph, context = self._fused(capture, selector, mode)
                context = context._replace(store=self._stores[lane]) if lane else context
                programs[key] = self._planned(graph, context)
        return programs[key]

    def _programs_of(self, capture: Capture) -> dict[Hashable, Any]:
        return capture.programs

    def _latest_program(self, request: Request) -> Any:
        """A wrapper that skips work runs a whole program when that is quicker."""
        return self._program(request, self._latest_mode or self._mode)

    def _fused(self, capture: Capture, selector: Selector, mode: Mode) -> tuple[Graph, Context]:
        context = Context(selector, mode, self._exact, capture.store, capture.graph.inputs)
        graph = capture.graph
        if mode is Mode.WHOLE:
            graph, context = in_pieces(graph, context)
        return fuse(graph, context), context

    def _planned(self, graph: Graph, context: Context) -> Program:
        return Program(graph, context)

    def _whole(self, request: Request, inputs: list[Tensor], outs: list[Any]) -> list[Tensor]:
        """All of every output, in `outs` where those are given."""
        if (apart := self._apart(request)) is not None:
            outs = given_or_fresh(request, outs)
            if all(map(outputs.suits_kernels, outs)) and apart.run(inputs, outs):
                vars(self)["_latest_mode"] = Mode.WHOLE
                return outs
        program: Program = self._program(request, Mode.WHOLE)
        if (graphed := self._graphed(program, request)) is not None:
            results = graphed.run(functools.partial(_whole_results, program, request), inputs)
            return [*map(outputs.deliver, results.tensors, given_or_fresh(request, outs))]
        if (pieces := program.context.pieces) == 1:
            return _run_whole(program, request, inputs, outs)
        outs = given_or_fresh(request, outs)
        for piece in zip(*(x.detach().chunk(pieces) for x in (*inputs, *outs)), strict=True):
            _run_whole(program, request, piece[: len(inputs)], piece[len(inputs) :])
        return outs

    def _graphed(self, program: Program, request: Request) -> Graphed | None:
        """From the second call on, with Triton: other backends wait for the device."""
        capture, selector = request.outcome.capture, request.selector
        if selector.region.counts_on_host or request.watcher or capture is None:
            return None
        return self._graphs.of(program) if selector in capture.first_calls else None

    def _apart(self, request: Request) -> Apart | None:
        """For a batch whose pieces can each have a thread. A watcher follows one at a time."""
        capture, selector, lane = request.outcome.capture, request.selector, request.lane
        assert capture is not None
        if request.watcher or capture.graph.batch < 2:
            return None
        programs, key = self._programs_of(capture), (selector, selector.machine(), lane)
        if key not in programs:
            context = Context(selector, Mode.WHOLE, self._exact, capture.store)
            with torch.inference_mode(False), without_collections():
                programs[key] = Apart(capture.graph, context, lambda n: self._stores[lane, n])
        found: Apart = programs[key]
        return found if found.applies else None

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        raise NotImplementedError

    def _part(self, module: nn.Module) -> "Wrapper":
        return self._as_part(module, self._exact, self._captures.store)

    def _request(self, positional: Any, named: dict[str, Any], may_try: bool = True) -> Request:
        if named and isinstance(self._model, NamedInputs):
            positional, named = self._model.by_position(positional, named)
        inputs, arguments = split_arguments(positional, named)
        if all(map(is_ordinary, inputs)):
            for number, x in enumerate(inputs):
                check_storage("input", x)
                inputs[number] = x.resolve_neg() if x.is_neg() else x
        else:
            arguments = arguments._replace(foreign="sparse, nested or subclassed tensor")
        size = size_of(inputs, arguments)
        outcome = self._captures.find(size, inputs, arguments, may_try)
        on = (
            outcome.capture.stand_ins
            if outcome.capture
            else [*{x.device: x for x in inputs}.values()]
        )
        selector = selector_for(on[0]) if len(on) == 1 else TORCH
        return Request(inputs, arguments, size, outcome, selector)

    def _warn(self, failure: str) -> None:
        self._has_warned, name = True, type(self._model).__name__
        if summary := self._parts and self._parts.summary():
            message = f"{name} cannot be captured whole: {failure}. {summary}"
        else:
            message = f"{name} cannot be captured, so it runs as it is, in full: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=_callers_level())

    def _in_pytorch(self, inputs: Sequence[Tensor], arguments: Structure) -> Any:
        positional, named = arguments.filled(inputs)
        return self._model(*positional, **named)

    def _in_parts(self, request: Request) -> Any:
        if request.outcome.is_refused:
            return self._in_pytorch(request.inputs, request.arguments)
        if self._parts is None:
            note_writes = self._captures.note_writes
            self._parts = Parts(self._model, self._part, self._turns, note_writes, self._exact)
        with self._parts.in_place(request.size, request.watcher):
            return self._in_pytorch(request.inputs, request.arguments)

    def _answer_uncaptured(self, request: Request, mask: object, out: object) -> Any:
        self._captures.expect_changes()
        return self._masked_into(self._in_parts(request), request, mask, out)

    def _masked_into(self, whole: Any, request: Request, mask: object, out: object) -> Any:
        if mask is None and out is None:
            return whole
        results, structure = split(whole)
        values = [Value.like(result) for result in results]
        masks, outs = masks_and_outs(structure, values, request.inputs, mask, out)
        for number, (result, flags) in enumerate(zip(results, masks, strict=True)):
            if outs[number] is None:
                outs[number] = outputs.fresh(values[number], request.inputs, flags is not None)
            kept = result if flags is None else torch.where(flags, result, outs[number])
            outputs.deliver(kept, outs[number])
        return structure.filled(outs)


def given_or_fresh(request: Request, outs: Sequence[Any]) -> list[Tensor]:
    assert request.capture is not None
    pairs = zip(request.capture.graph.outputs, outs, strict=True)
    return [outputs.fresh(y, request.inputs, False) if out is None else out for y, out in pairs]


def _run_whole(
    program: Program, request: Request, inputs: Sequence[Tensor], outs: Sequence[Any]
) -> list[Tensor]:
    tensors = program.start(inputs)
    outs = outputs.bind(program, tensors, outs, [None] * len(outs), request.inputs)
    program.run(tensors, None, request.watcher)
    return [*map(outputs.deliver, map(tensors.__getitem__, program.graph.outputs), outs)]


def _whole_results(program: Program, request: Request, inputs: list[Tensor]) -> Results:
    tensors, nothing = program.start(inputs), [None] * len(program.graph.outputs)
    outputs.bind(program, tensors, nothing, nothing, request.inputs)
    program.run(tensors, None, None)
    return Results([tensors[y] for y in program.graph.outputs])


def _callers_level() -> int:
    """Of the nearest frame that is neither ours nor PyTorch's."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("skimconv.", "torch.")):
        frame, level = frame.f_back, level + 1
    return level


def masks_and_outs(
    structure: Structure, values: list[Value], inputs: list[Tensor], mask: object, out: object
) -> tuple[list[Tensor | None], list[Any]]:
    """For each output, its mask as booleans and the tensor to write; either may be None."""
    if mask is None and out is None:
        return [None] * len(values), [None] * len(values)
    masks = list(map(outputs.checked_flags, structure.matched("mask", mask), values))
    outs = structure.matched("out", out)
    if out is not None:
        outputs.check_outs(outs, values, [*filter(is_ordinary, inputs), *masks])
    return masks, outs


def check_is_evaluating(model: nn.Module) -> None:
    fixed = {part for each in model.modules() if _is_exported(each) for part in each.modules()}
    for name, module in model.named_modules():
        if module.training and module not in fixed:
            raise ValueError(
                f"{f'model.{name}' if name else 'model'} is in training mode, but this is for "
                "inference: call model.eval() first, or use skimconv.convert(model) to train"
            )


def _is_exported(module: nn.Module) -> bool:
    """Its mode was fixed when it was exported, whatever it reports. A copy has lost its `eval`."""
    if not isinstance(module, torch.fx.GraphModule):
        return False
    called = {node.target for node in module.graph.find_nodes(op="call_module")}
    has_operators = any(private.has_schema(node.target) for node in module.graph.nodes)
    return "eval" in vars(module) or (has_operators and called <= {private.GUARDS})


def _labelled(instruction: Instruction, call: Callable[[], Any]) -> Any:
    label = f"skimconv::{instruction.route} {instruction.node.name}"
    with torch.profiler.record_function(label):
        return call()
