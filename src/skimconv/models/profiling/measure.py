"""`profile`."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.compiler.footprints import is_global
from skimconv.compiler.graph import Convolution, Node, Value
from skimconv.compiler.instruction import Instruction
from skimconv.core.operations import Hold
from skimconv.core.private import eager
from skimconv.models.masked import Masked
from skimconv.models.optimized import optimize
from skimconv.models.parts import PartCall
from skimconv.models.profiling.report import Layer, Profile
from skimconv.models.profiling.sparse import SparseTimes
from skimconv.models.stream import Stream
from skimconv.models.wrapper import Request, Wrapper
from skimconv.ops.arguments import integer
from skimconv.select import with_fallback

_OURS, _WATCHED, _DENSE = object(), object(), object()
_NEARLY_DENSE = 0.99


class Clock:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._devices = {x.device for x in inputs if not (x.is_cpu or x.is_meta)}
        self.samples: dict[Hashable, list[float]] = defaultdict(list)
        self.computed: dict[Instruction, float] = {}  # the share of each watched one's output
        self._runs: Counter[Instruction] = Counter()

    def now(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def timed(
        self, key: Hashable, function: Callable[..., Any], /, *args: Any, **named: Any
    ) -> Any:
        started = self.now()
        result = function(*args, **named)
        self.samples[key].append(self.now() - started)
        return result

    def median(self, key: Hashable) -> float:
        return statistics.median(self.samples.get(key, [0.0]))

    def watch(self, instruction: Instruction, call: Callable[[], Any]) -> Any:
        result, region = self.timed(instruction, call), instruction.computed
        self.computed[instruction] = 1.0 if region is None else region.count / region.flags.numel()
        if self._runs[instruction] % instruction.pieces:  # a later piece of the same call
            times = self.samples[instruction]
            times[-2:] = [sum(times[-2:])]
        self._runs[instruction] += 1
        return result


@eager
def profile(
    model: Wrapper | nn.Module,
    /,
    *inputs: Any,
    mask: Any = None,
    out: Any = None,
    repeats: int = 5,
    **named: Any,
) -> Profile:
    """Time a call layer by layer, beside dense PyTorch. Print the result for a table.

    Args:
        model: From `optimize`, `Masked` or `Stream`; or a module, which is then optimized, or
            masked if `mask` is given. A stream is timed on the step from its held frames to
            `inputs`, and has taken that step afterwards.
        inputs: The model's, as are further named arguments.
        mask: For `Masked`.
        out: Passed to the wrapper.
        repeats: How many calls each median is of.
    """
    repeats = integer("repeats", repeats, 1)
    if isinstance(model, Wrapper):
        wrapper = model
    else:
        wrapper = optimize(model) if mask is None else Masked(model)
    if mask is not None and not isinstance(wrapper, Masked):
        raise TypeError(f"mask is given, but model is {type(wrapper).__name__} and not Masked")
    return with_fallback(partial(_measured, wrapper, inputs, named, mask, out, repeats))


def _measured(
    wrapper: Wrapper, inputs: Any, named: dict[str, Any], mask: Any, out: Any, repeats: int
) -> Profile:
    with wrapper._lock, torch.no_grad():
        request = wrapper._request(inputs, named)
        clock = Clock(request.inputs)
        rewind, watched = _rewinder(wrapper, request), request._replace(watcher=clock.watch)
        wrapper._ordered_answer(request, mask, out)
        fusing = wrapper._parts.sparse if wrapper._parts and not request.capture else None
        sparse = SparseTimes(fusing, clock.now) if fusing and fusing.is_used else None
        whole = partial(wrapper._call, inputs, named, mask, out)
        by_layer = partial(clock.timed, _WATCHED, wrapper._uncast_answer, watched, mask, out)
        dense = partial(clock.timed, _DENSE, wrapper._in_pytorch, request.inputs, request.arguments)
        if sparse is not None:
            sparse.logged(whole)
            by_layer, dense = partial(sparse.ours, by_layer), partial(sparse.in_pytorch, dense)
        for _ in range(repeats):
            rewind()
            if sparse is None:
                clock.timed(_OURS, whole)
            else:
                sparse.logged(partial(clock.timed, _OURS, whole))
            rewind()
            by_layer()
        parts = wrapper._parts.watched if wrapper._parts else []
        calls = [PartCall("", wrapper, request)] if request.capture else parts
        for _ in range(repeats):
            dense()
            for path, _, each in calls:
                assert each.capture is not None
                each.capture.trace.run(each.inputs, partial(_timed_in, clock, path))
        rows = sparse.layers() if sparse else []
        return _summary(wrapper, request, calls, rows, clock, mask is not None)


def _timed_in(clock: Clock, path: str, name: str, /, *call: Any, **named: Any) -> Any:
    return clock.timed((path, name), *call, **named)


def _rewinder(wrapper: Wrapper, request: Request) -> Callable[[], None]:
    """A function that takes a stream back to the frames that it holds now."""
    if not isinstance(wrapper, Stream):
        return lambda: None
    frames = wrapper._held_frames(request)

    def rewind() -> None:
        wrapper.reset()
        if frames is not None:
            wrapper._uncast_answer(request._replace(inputs=frames), None, None)

    return rewind


def _summary(
    wrapper: Wrapper,
    request: Request,
    calls: Sequence[PartCall],
    sparse: Sequence[Layer],
    clock: Clock,
    is_masked: bool,
) -> Profile:
    seconds, dense = clock.median(_OURS), clock.median(_DENSE)
    is_whole = request.capture is not None
    layers = [each for call in calls for each in _layers(call, clock, is_masked and is_whole)]
    layers[:0] = sparse
    captures = {each.capture: each.selector for _, _, each in calls if each.capture}
    capturing = sum(capture.seconds for capture in captures)
    first = sum(capture.first_calls[selector] for capture, selector in captures.items())
    if is_whole:
        samples = clock.samples[_WATCHED], *(clock.samples[each] for each in clock.computed)
        handling = statistics.median(
            all_ - sum(each) for all_, *each in zip(*samples, strict=False)
        )
        return Profile(
            tuple(layers), seconds, dense, handling, capturing, max(first - seconds, 0.0)
        )
    ours, theirs = (
        sum(getattr(each, of) for each in layers) for of in ("seconds", "dense_seconds")
    )
    left = max(clock.median(_WATCHED if layers else _OURS) - ours, 0.0), max(dense - theirs, 0.0)
    name, reason = type(wrapper._model).__name__, f"not captured: {request.outcome.failure}"
    reason = "the code between sparse layers" if sparse else reason
    layers.append(Layer(name, (), "torch", reason, None, 1.0, 0, 0, *left))
    return Profile(tuple(layers), seconds, dense, 0.0, capturing, max(first - ours, 0.0))


def _layers(call: PartCall, clock: Clock, is_masked: bool) -> list[Layer]:
    path, wrapper, request = call
    program, causes = wrapper._latest_program(request), {}
    if is_masked or isinstance(wrapper, Stream):
        causes = global_causes(program.graph.nodes, backward=is_masked)
    layers = []
    for each in program.instructions:
        if each.route == "view":
            continue
        node, computed, note = each.node, clock.computed.get(each, 0.0), ""
        if computed == 1 and node.output in causes and not is_global(node):
            note = f"in full {'before' if is_masked else 'after'} {causes[node.output]}"
        unfused = sum(clock.median((path, name)) for name, _ in node.origins)
        layers.append(described(each, computed, note, clock.median(each), unfused))
    return [replace(each, name=f"{path}.{each.name}") for each in layers] if path else layers


def global_causes(nodes: Sequence[Node], backward: bool) -> dict[Value, str]:
    """The nearest global operation that needs, or else feeds, all of each value that has one."""
    causes: dict[Value, str] = {}
    for node in nodes[::-1] if backward else nodes:
        sources, targets = ([node.output], node.inputs)[:: 1 if backward else -1]
        cause = next((causes[each] for each in sources if each in causes), None)
        if is_global(node):
            cause = f"{node.name} ({node.origins[-1][1]})" if node.origins else node.name
        if cause is not None:
            causes |= dict.fromkeys(targets, cause)
    return causes


def _reason(instruction: Instruction, density: float | None) -> str:
    node, plan = instruction.node, instruction.usual_plan
    if isinstance(node.operation, Hold):
        kind = "threshold" if node.operation.measure == "largest" else "tolerance"
        return f"{kind} {node.operation.threshold:.3g}"
    if is_global(node):
        return "global or unknown operation"
    if plan is None:
        return "no kernel of our own"
    if instruction.route != plan.route:
        return "backend or device"
    if density is not None and plan.route == "pruned":
        return f"{1 - density:.0%} zeros"
    if density is not None and density < _NEARLY_DENSE and plan.route == "gather":
        return f"{1 - density:.0%} zeros do not repay the pruned kernel"
    return plan.reason


def described(
    instruction: Instruction, computed: float, note: str, seconds: float, dense: float
) -> Layer:
    node, route, density, whole, done = instruction.node, instruction.route, None, 0, 0
    convs = [part.operation for part in node.parts if isinstance(part.operation, Convolution)]
    sizes = [math.prod(conv.weights.weight.shape) for conv in convs]
    for conv, size in zip(convs, sizes, strict=True):
        geometry, kept = conv.geometry, conv.weights.nonzeros
        narrow = geometry.input_shape if geometry.transposed else geometry.output_shape
        positions = instruction.pieces * node.output.shape[0] * math.prod(narrow)
        density, whole = (density or 0) + kept / sum(sizes), whole + positions * size
        done += round(computed * positions * (kept if route == "pruned" else size))
    plan = instruction.usual_plan
    reason = _reason(instruction, density)
    return Layer(
        name=node.name,
        operations=tuple(operation for _, operation in node.origins)
        or ("copy",) * (route != "hold"),
        route=route,
        reason=f"{reason}; {note}" if note else reason,
        density=density,
        computed=computed,
        multiply_adds=done,
        skipped_multiply_adds=whole - done,
        seconds=seconds,
        dense_seconds=dense,
        algorithm=plan.name if plan else "torch" if route == "torch" else "",
    )
