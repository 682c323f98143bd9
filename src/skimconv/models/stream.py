"""`Stream`."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.checking import accepts
from skimconv.compiler.graph import Graph
from skimconv.compiler.held import Held, changes_of
from skimconv.compiler.instruction import Context
from skimconv.compiler.program import Program
from skimconv.compiler.store import Store
from skimconv.compiler.stream_chain import stream_program
from skimconv.compiler.streaming import StreamProgram
from skimconv.compiler.structure import Structure, is_ordinary
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.checks import non_negative
from skimconv.core.private import eager
from skimconv.core.problem import Mode
from skimconv.core.region import Region
from skimconv.models.captures import KEPT_SIZES, Capture
from skimconv.models.forking import Forking
from skimconv.models.pacing import Pace
from skimconv.models.repeats import Repeats
from skimconv.models.sweeping.measure import sweep
from skimconv.models.sweeping.report import Sweep
from skimconv.models.tuning import tuned_thresholds
from skimconv.models.wrapper import Request, Wrapper, given_or_fresh, masks_and_outs
from skimconv.select import with_fallback

_FRAME_ADVICE = (
    "The model itself raised this: a Stream passes its arguments on as they are. If it takes "
    "floats [N, C, H, W], give it a decoder's uint8 frame [H, W, C] as "
    "torch.as_tensor(frame).permute(2, 0, 1)[None] / 255."
)


class _State(NamedTuple):
    kind: Hashable  # calls of one kind continue from each other
    frames: list[Held]
    pace: Pace
    program: StreamProgram | None = None  # the one whose values are those of these frames


class Recomputed(NamedTuple):
    name: str  # of a convolution
    multiply_adds: int  # for its whole output
    flags: Tensor  # [N, 1, *spatial] of its output


class Stream(Forking):
    """`model` for video, recomputing only what has changed since the last frame.

    It holds a frame, in which a pixel is replaced whenever any of its channels differs from the
    held value by more than `threshold`, and returns `model(held)` to rounding. The weights are
    copied now, and `model`, which must be in evaluation mode, is never changed.

    Args:
        threshold: In the units of the frames.
        layer_thresholds: By the names of convolutions, whose inputs are then held likewise. These
            trade accuracy for speed; `tune` finds them.
        tolerance: Inside the model, a pixel of a feature map is held until it has moved, as a root
            mean square over its channels, by more than this share of the map's own. That too
            trades accuracy for speed; `sweep` shows how.
        exact: As for `optimize`.
        strict: As for `optimize`.
    """

    _settings = *Wrapper._settings, "_threshold", "_layers", "_tolerance"
    _mode = Mode.STREAM
    _turns = 8  # so that a head which serves several maps follows each
    # As for a part, which follows its inputs exactly.
    _threshold = _tolerance = 0.0
    _layers: Mapping[str, float] = MappingProxyType({})

    def __init__(
        self,
        model: nn.Module,
        threshold: float = 0.02,
        *,
        layer_thresholds: Mapping[str, float] | None = None,
        tolerance: float = 0.0,
        exact: bool = False,
        strict: bool = False,
    ) -> None:
        threshold = non_negative("threshold", threshold)
        tolerance = non_negative("tolerance", tolerance)
        super().__init__(model, exact=exact, strict=strict)
        self._threshold, self._tolerance = threshold, tolerance
        self.layer_thresholds = {} if layer_thresholds is None else layer_thresholds

    def _start(self) -> None:
        super()._start()
        self._state: _State | None = None
        self._programs: dict[Hashable, Any] = {}
        self._planned_capture: Capture | None = None
        self._repeats = Repeats(self._model)
        self._accepted: Cache[Hashable, bool] = Cache(KEPT_SIZES)

    @property
    def threshold(self) -> float:
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        self._threshold = non_negative("threshold", threshold)

    @property
    def tolerance(self) -> float:
        """Assigning to it resets the stream."""
        return self._tolerance

    @tolerance.setter
    def tolerance(self, tolerance: float) -> None:
        with self._lock:
            self._tolerance = non_negative("tolerance", tolerance)
            self.reset()
            self._drop_programs()
            for part in self._parts.wrappers.values() if self._parts else ():
                part.tolerance = tolerance

    @property
    def layer_thresholds(self) -> Mapping[str, float]:
        """A copy. Assigning to it resets the stream."""
        return dict(self._layers)

    @layer_thresholds.setter
    def layer_thresholds(self, thresholds: Mapping[str, float]) -> None:
        if not isinstance(thresholds, Mapping):
            kind = type(thresholds).__name__
            raise TypeError(f"layer_thresholds is a {kind}, but must map layer names to numbers")
        layers = {k: non_negative(f"layer_thresholds[{k!r}]", v) for k, v in thresholds.items()}
        with self._lock:
            self._layers = layers
            self.reset()
            self._drop_programs()

    @eager
    def forward(self, *frames: Any, out: Any = None, **named: Any) -> Any:
        """The model's result for the held frames. `out` mirrors its structure, and receives it."""
        return self._call(frames, named, None, out)

    @eager
    def reset(self) -> None:
        """Forget the held frames: the next call takes its own whole."""
        with self._lock:
            self._order.before_freeing()
            self._state = None
            self._repeats.forget()
            for part in self._parts.wrappers.values() if self._parts else ():
                part.reset()

    @eager
    def fork(self) -> "Stream":
        """A stream for another camera, with these settings and no held frames.

        Both share weights and plans, and may run in two threads at once.
        """
        return self._forked()

    def _recomputed(self) -> list[Recomputed]:
        """For each captured convolution, what the latest call had to compute."""
        parts = self._parts.wrappers.values() if self._parts else ()
        found = [each for part in parts for each in part._recomputed()]
        programs = [each for each in self._programs.values() if isinstance(each, StreamProgram)]
        for program in programs if self._state else ():
            for node, conv in program.graph.convolutions():
                flags = self._latest_mode is Mode.WHOLE or program.recomputed(node)
                flags = torch.as_tensor(flags).expand(node.output.mask_shape)
                narrow = (node.inputs[0] if conv.geometry.transposed else node.output).mask_shape
                products = math.prod(narrow) * math.prod(conv.weights.weight.shape)
                found.append(Recomputed(node.name, products, flags))
        return found

    def _part(self, module: nn.Module) -> Wrapper:
        part = self._as_part(module, self._exact, self._captures.store)
        part._tolerance = self._tolerance
        return part

    @eager
    def tune(self, frames: Iterable[Any], max_error: float) -> Mapping[str, float]:
        """Set and return `layer_thresholds` that save work within `max_error`, and reset.

        Args:
            frames: Consecutive samples; each is an input, or a tuple of inputs.
            max_error: The most that any output element may differ, on these frames, from what
                this stream gives without layer thresholds.
        """
        max_error = non_negative("max_error", max_error)
        # Copies, because a camera may yield the same buffer for every frame.
        copies = (private.tree_map_only(Tensor, Tensor.clone, frame) for frame in frames)
        samples = [frame if isinstance(frame, tuple) else (frame,) for frame in copies]
        if len(samples) < 2:
            raise ValueError(f"frames has {len(samples)} entries, but tuning needs at least 2")
        with self._lock, torch.no_grad():
            requests = [self._request(sample, {}) for sample in samples]
            if (capture := requests[0].capture) is None:
                failure = requests[0].outcome.failure
                raise ValueError(f"model must be captured whole to be tuned, but {failure}")
            if any(each.size != requests[0].size for each in requests):
                raise ValueError("frames differ in shape or dtype, but must be of one video")
            video = [each.inputs for each in requests]

            def tuned() -> Mapping[str, float]:
                selector = self._request(samples[0], {}).selector
                with private.without_autocast():
                    fused = self._fused(capture, selector, Mode.STREAM)
                    settings = self._threshold, self._tolerance
                    return tuned_thresholds(*fused, video, *settings, max_error)

            self.layer_thresholds = with_fallback(tuned)
            return self.layer_thresholds

    @eager
    def sweep(
        self,
        frames: Iterable[Any],
        metric: Callable[[Any, Any], float] | None = None,
        *,
        thresholds: Iterable[float] | None = None,
        tolerances: Iterable[float] | None = None,
        max_error: float = 0.05,
        progress: bool = False,
    ) -> Sweep:
        """Time, work and error at each setting, against `optimize`. This stream is not changed.

        Args:
            frames: As for `tune`.
            metric: The error of `(result, reference)`: lower is better. By default, a relative one.
            thresholds: By default 0, 0.5, 1 and 2 times this stream's own.
            tolerances: By default 0, 0.02, 0.05, 0.1 and this stream's own.
            max_error: The most that the recommended setting's mean error may be.
            progress: Show a bar on standard error.
        """
        return sweep(self, frames, metric, thresholds, tolerances, max_error, progress)

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        inputs, watcher = request.inputs, request.watcher
        if (capture := request.capture) is None:
            return self._answer_in_parts(request, out)
        values, structure = capture.graph.outputs, capture.trace.results
        _, outs = masks_and_outs(structure, values, inputs, None, out)
        program: StreamProgram = self._program(request, Mode.STREAM)
        state, graphed = self._state, self._graphed(program, request)
        if graphed and state and state.program is program and state.kind == _kind(request):
            outs, vars(self)["_state"] = given_or_fresh(request, outs), None
            program.advance_by_graph(graphed, state.frames, inputs, self._threshold, outs)
            vars(self)["_state"] = state
            return structure.filled(outs)
        state, changes = self._held(request)
        frames = [frame.tensor for frame in state.frames]
        shares = (1 if each is None else each.share or 0 for each in changes.values())
        if state.pace.runs_whole(change := max(shares, default=0)):
            results = self._whole(request, frames, outs)
            vars(self)["_state"] = state._replace(program=None)
            return structure.filled(results)
        outs = given_or_fresh(request, outs)
        if out is not None:
            torch.autograd.graph.increment_version(outs)  # which the kernels do not do
        if state.program is not program:
            program.restart(frames, watcher, outs)
        else:
            program.advance(changes, watcher, outs)
            if not self._layers:  # whose errors `tune` has bounded for this very sequence
                state.pace.note(change, program.load)
        vars(self)["_state"] = state._replace(program=program)
        return structure.filled(outs)

    def _answer_in_parts(self, request: Request, out: object) -> Any:
        if not all(map(is_ordinary, request.inputs)):
            return self._answer_uncaptured(request, None, out)
        earlier, (state, changes) = self._state, self._held(request)
        self._state = state._replace(program=None)
        if changes or state is not earlier or request.arguments.foreign or request.watcher:
            return self._answer_uncaptured(self._for_held(state, request), None, out)
        self._captures.expect_changes()
        whole = self._repeats.result(lambda: self._in_parts(self._for_held(state, request)))
        return self._masked_into(whole, request, None, out)

    def _for_held(self, state: _State, request: Request) -> Request:
        return request._replace(inputs=self._as_given(state.frames, request))

    def _as_given(self, frames: list[Held], request: Request) -> list[Tensor]:
        """Copies in the layouts of the call, or contiguous ones if the model refuses those."""
        pairs = zip(request.inputs, frames, strict=True)
        copies = [torch.empty_like(x).copy_(frame.tensor) for x, frame in pairs]
        if all(x.is_contiguous() for x in copies):
            return copies
        if (layouts := tuple(map(Tensor.stride, copies))) not in self._accepted:
            self._accepted.put(layouts, accepts(self._model, copies, request.arguments))
        return copies if self._accepted[layouts] else [x.contiguous() for x in copies]

    def _in_pytorch(self, inputs: Sequence[Tensor], arguments: Structure) -> Any:
        try:
            with self._model_lock:
                return super()._in_pytorch(inputs, arguments)
        except Exception as error:
            if hasattr(error, "add_note"):  # from Python 3.11 on
                error.add_note(_FRAME_ADVICE)
            raise

    def _held(self, request: Request) -> tuple[_State, dict[int, Region | None]]:
        """The state with the frames taken in, and the changed ones by number.

        The caller puts the state back when all else agrees with it, so an interruption resets.
        """
        inputs, selector, kind = request.inputs, request.selector, _kind(request)
        if self._state is None or self._state.kind != kind:
            self.reset()
            return _State(kind, [Held(x) for x in inputs], Pace()), {}
        state, vars(self)["_state"] = self._state, None
        if changes := changes_of(state.frames, inputs, self._threshold, selector.region):
            self._repeats.forget()
        return state, changes

    def _held_frames(self, request: Request) -> list[Tensor] | None:
        """Copies of those that `request` would continue from."""
        if self._state is None or self._state.kind != _kind(request):
            return None
        return [frame.tensor.clone() for frame in self._state.frames]

    def _programs_of(self, capture: Capture) -> dict[Hashable, Any]:
        """Its own, for forks share captures. Only the latest stay, since each is large."""
        if capture is not self._planned_capture:
            self._drop_programs()
            vars(self)["_planned_capture"] = capture
        return self._programs

    def _planned(self, graph: Graph, context: Context) -> Program:
        if context.mode is Mode.WHOLE:
            return Program(graph, context._replace(store=Store(self._order.before_freeing)))
        names = [node.name for node, _ in graph.convolutions()]
        if unknown := [name for name in self._layers if name not in names]:
            raise ValueError(
                f"layer_thresholds names {unknown}, but the model's convolutions are {names}"
            )
        self._drop_programs()  # of another backend
        return stream_program(graph, context, self._layers, self._tolerance)

    def _drop_programs(self) -> None:
        self._order.before_freeing()
        if self._state is not None:
            self._state = self._state._replace(program=None)
        self._programs.clear()


def _kind(request: Request) -> Hashable:
    return request.size, request.selector, *((x.shape, x.dtype, x.device) for x in request.inputs)
