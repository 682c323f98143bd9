"""What `optimize`, `Masked` and `Stream` share: a snapshot of the model and its captured graphs."""

import inspect
import threading
import time
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skimconv.compiler.capture import CaptureError, RefusedInputsError
from skimconv.compiler.capture.checking import check, layouts_of
from skimconv.compiler.capture.lowering import lower
from skimconv.compiler.capture.tracing import Trace, trace
from skimconv.compiler.fusion import fuse
from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.instruction import Context, Instruction
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.store import Store
from skimconv.compiler.structure import Structure, is_ordinary, split, split_arguments
from skimconv.core import private
from skimconv.core.cache import Cache, lazy
from skimconv.core.checks import check_storage
from skimconv.core.problem import Mode
from skimconv.models import outputs
from skimconv.models.ordering import CallOrder
from skimconv.nn.copying import independent_copy
from skimconv.select import TORCH, Selector, selector_for

_KEPT_CAPTURES = 8


@dataclass(eq=False)
class Capture:
    trace: Trace
    graph: Graph
    seconds: float
    programs: dict[Selector, Any] = field(default_factory=dict)
    first_calls: dict[Selector, float] = field(default_factory=dict)  # their seconds
    objections: dict[Hashable, str] = field(default_factory=dict)  # by the inputs' layouts

    @lazy
    def stand_ins(self) -> list[Tensor]:
        """An empty tensor on each device that the graph uses."""
        values = *self.graph.inputs, *(node.output for node in self.graph.nodes)
        return [torch.empty(0, device=each) for each in {v.device for v in values} - {None}]

    @lazy
    def gpus(self) -> list[torch.device]:
        return _gpus(self.stand_ins)


class Request(NamedTuple):
    """One call. Without a capture it goes to the model itself."""

    inputs: list[Tensor]
    arguments: Structure
    capture: Capture | None
    selector: Selector
    watcher: Watcher | None = None


class Wrapper:
    _exact = False  # for pickles that do not say
    _mode: Mode

    def __init__(self, model: nn.Module, *, exact: bool = False) -> None:
        if not isinstance(exact, bool):
            raise TypeError(f"exact is {exact!r}, but must be True or False")
        if not isinstance(model, nn.Module):
            advice = ": wrappers do not nest, and each includes what optimize does"
            raise TypeError(
                f"model is a {type(model).__name__}, but must be a torch.nn.Module"
                f"{advice if isinstance(model, Wrapper) else ''}"
            )
        _check_is_evaluating(model)
        self._model, self._exact = independent_copy(model, with_hooks=True), exact
        self._start()

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._order, self._store = CallOrder(), Store()
        self._captures: Cache[Hashable, Capture | str] = Cache(
            _KEPT_CAPTURES, self._order.before_freeing
        )
        self._failure = ""  # why the latest call without a capture has none
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy captures the model anew."""
        return {"_model": independent_copy(self._model, with_hooks=True), "_exact": self._exact}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        """The state is a copy already, and in one of that, closures would point at the first."""
        result = object.__new__(type(self))
        result.__setstate__(self.__getstate__())
        return result

    def _call(self, positional: Any, named: dict[str, Any], mask: object, out: object) -> Any:
        had_grad = torch.is_grad_enabled()
        try:
            private.set_grad_enabled(False)  # in a tenth of the time of `no_grad`
            with self._lock:
                return self._ordered_answer(self._request(positional, named), mask, out)
        finally:
            private.set_grad_enabled(had_grad)

    def _ordered_answer(self, request: Request, mask: object, out: object) -> Any:
        capture, started = request.capture, time.perf_counter()
        gpus = capture.gpus if capture else _gpus(request.inputs)
        streams = self._order.begin(gpus) if gpus else ()
        try:
            if private.is_profiling():
                with torch.profiler.record_function(f"skimconv::{type(self).__name__}"):
                    result = self._answer(request._replace(watcher=_labelled), mask, out)
            else:
                result = self._answer(request, mask, out)
        finally:
            self._order.end(streams)
        if capture is not None:
            capture.first_calls.setdefault(request.selector, time.perf_counter() - started)
        elif not self._has_warned:  # only now: inputs that the model refuses deserve no warning
            self._warn()
        return result

    def _program(self, capture: Capture, selector: Selector) -> Any:
        if selector not in capture.programs:
            with torch.inference_mode(False):
                capture.programs[selector] = self._planned(*self._fused(capture, selector))
        return capture.programs[selector]

    def _fused(self, capture: Capture, selector: Selector) -> tuple[Graph, Context]:
        context = Context(selector, self._mode, self._exact, self._store, capture.graph.inputs)
        return fuse(capture.graph, context), context

    def _planned(self, graph: Graph, context: Context) -> Program:
        return Program(graph, context)

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        raise NotImplementedError

    def _request(self, positional: Any, named: dict[str, Any]) -> Request:
        inputs, arguments = split_arguments(positional, named)
        if all(map(is_ordinary, inputs)):
            for number, x in enumerate(inputs):
                check_storage("input", x)
                inputs[number] = x.resolve_neg() if x.is_neg() else x
        else:
            arguments = arguments._replace(foreign="sparse, nested or subclassed tensor")
        capture = self._capture(inputs, arguments)
        on = capture.stand_ins if capture else [*{x.device: x for x in inputs}.values()]
        return Request(inputs, arguments, capture, selector_for(on[0]) if len(on) == 1 else TORCH)

    def _capture(self, inputs: list[Tensor], arguments: Structure) -> Capture | None:
        is_cast, captures = private.is_autocasting(), self._captures
        key: Hashable = is_cast, arguments.foreign
        if arguments.foreign is None:
            key = is_cast, arguments, *[(x.shape, x.dtype, x.device) for x in inputs]
        found = captures.get(key) or self._captured(inputs, arguments)
        if found is not next(reversed(captures.values()), None):
            captures.put(key, found)
        failure = found if isinstance(found, str) else self._objection(found, inputs, arguments)
        if isinstance(found, Capture) and not failure:
            return found
        self._failure = failure
        return None

    def _captured(self, inputs: list[Tensor], arguments: Structure) -> Capture | str:
        """The capture, or why there is none."""
        started = time.perf_counter()
        try:
            if private.is_autocasting():
                raise CaptureError("autocast is on; convert the model's dtype instead")
            with torch.inference_mode(False), torch.no_grad():
                traced = trace(self._model, inputs, arguments)
                graph = lower(traced, self._store)
        except Exception as error:  # noqa: BLE001  (export raises whatever the model's code does)
            return _reason(error)
        return Capture(traced, graph, time.perf_counter() - started)

    def _objection(self, capture: Capture, inputs: list[Tensor], arguments: Structure) -> str:
        """Why the capture does not hold for inputs in these layouts; empty if it does."""
        if (layouts := layouts_of(inputs)) not in capture.objections:
            started, objection = time.perf_counter(), ""
            try:
                with torch.inference_mode(False), torch.no_grad():
                    check(capture.trace, self._model, inputs, arguments)
            except RefusedInputsError as error:
                return str(error)
            except Exception as error:  # noqa: BLE001  (the trace may fail where the model does not)
                objection = _reason(error)
            capture.objections[layouts] = objection
            capture.seconds += time.perf_counter() - started
        return capture.objections[layouts]

    def _warn(self) -> None:
        self._has_warned, name = True, type(self._model).__name__
        message = f"{name} cannot be captured, so it runs as it is, in full: {self._failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=_callers_level())

    def _in_pytorch(self, inputs: Sequence[Tensor], arguments: Structure) -> Any:
        positional, named = arguments.filled(inputs)
        return self._model(*positional, **named)

    def _answer_in_pytorch(self, request: Request, mask: object, out: object) -> Any:
        whole = self._in_pytorch(request.inputs, request.arguments)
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


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, CaptureError) else f"{type(error).__name__}: "
    return f"{kind}{str(error).strip()}".partition("\n")[0]


def _callers_level() -> int:
    """Of the nearest frame that is neither ours nor that of PyTorch's compiler."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("skimconv.", "torch._")):
        frame, level = frame.f_back, level + 1
    return level


def _gpus(tensors: list[Tensor]) -> list[torch.device]:
    return [*{x.device: None for x in tensors if x.is_cuda}]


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


def _check_is_evaluating(model: nn.Module) -> None:
    if isinstance(model, torch.fx.GraphModule) and "eval" in vars(model):
        return  # from `ExportedProgram.module()`: its mode was fixed when it was exported
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(
                f"{f'model.{name}' if name else 'model'} is in training mode, but this is for "
                "inference: call model.eval() first, or use skimconv.convert(model) to train"
            )


def _labelled(instruction: Instruction, *operands: Any) -> Any:
    label = f"skimconv::{instruction.route} {instruction.node.name}"
    with torch.profiler.record_function(label):
        return instruction(*operands)
