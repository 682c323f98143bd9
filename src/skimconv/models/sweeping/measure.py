"""Runs a clip through `optimize`, and through a fork of a stream at each setting."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from skimconv.compiler.structure import split
from skimconv.core.checks import non_negative
from skimconv.models.optimized import Optimized
from skimconv.models.sweeping.metric import Metric, check_comparable, relative_error
from skimconv.models.sweeping.progress import Bar
from skimconv.models.sweeping.replay import Replay, copied
from skimconv.models.sweeping.report import Setting, Sweep
from skimconv.models.sweeping.work import picture_of, typical, work_of

if TYPE_CHECKING:
    from skimconv.models.stream import Stream
    from skimconv.models.wrapper import Wrapper

_THRESHOLD_FACTORS = 0.0, 0.5, 1.0, 2.0  # with 0, since a model may magnify any error of its input
_TOLERANCES = 0.0, 0.02, 0.05, 0.1

_OPTIMIZE_PASSES = 3  # one for the references, and two that are timed
_SETTING_PASSES = 2


@torch.no_grad()
def sweep(
    stream: Stream,
    frames: Iterable[Any],
    metric: Metric | None,
    thresholds: Iterable[float] | None,
    tolerances: Iterable[float] | None,
    max_error: float,
    progress: bool,
) -> Sweep:
    """`Stream.sweep`. Frames that come as a `Replay` are not all held in memory."""
    if thresholds is None:
        thresholds = [stream.threshold * factor for factor in _THRESHOLD_FACTORS]
    if tolerances is None:
        tolerances = *_TOLERANCES, stream.tolerance
    thresholds, tolerances = _choices("thresholds", thresholds), _choices("tolerances", tolerances)
    max_error = non_negative("max_error", max_error)
    if metric is not None and not callable(metric):
        raise TypeError(f"metric is {metric!r}, but must be a function of (result, reference)")
    if not isinstance(progress, bool):
        raise TypeError(f"progress is {progress!r}, but must be True or False")

    fork, optimized = stream.fork(), _optimized(stream)
    with Bar(progress) as bar:
        trial = _Trial(frames, optimized, metric, bar)
        passes = _OPTIMIZE_PASSES + _SETTING_PASSES * len(thresholds) * len(tolerances)
        bar.expect(trial.length * (1 + passes))
        trial.take_references()
        # Before and after, so that a drift in the machine's speed favours neither side.
        before, settings = trial.optimized_seconds(), []
        for tolerance in tolerances:  # outermost, because a new one needs new plans
            fork.tolerance = tolerance
            for threshold in thresholds:
                fork.threshold = threshold
                settings.append(trial.measure(fork))
        seconds = (before + trial.optimized_seconds()) / 2
    settings.sort(key=lambda each: (each.threshold, each.tolerance))
    compared = tuple(replace(each, speed_up=seconds / each.seconds) for each in settings)
    return Sweep(compared, seconds, max_error, trial.length, _other_arguments(stream))


def _optimized(stream: Stream) -> Optimized:
    with stream._lock:
        return Optimized(stream._model, exact=stream._exact)


class _Trial:
    """A clip with its references. Wrappers run by `forward`, so that their hooks see no frame."""

    def __init__(
        self, frames: Iterable[Any], optimized: Wrapper, metric: Metric | None, bar: Bar
    ) -> None:
        if not isinstance(frames, Iterable):
            raise TypeError(f"frames is a {type(frames).__name__}, but must be iterable")
        # Copies, because a camera may yield the same buffer for every frame.
        self._frames = frames if isinstance(frames, Replay) else [*map(copied, frames)]
        self._optimized, self._metric, self._bar = optimized, metric, bar
        self._references = Replay(lambda: itertools.starmap(optimized.forward, self._inputs()))
        self.length = _checked_length(bar.over(self._inputs(), "Reading"))

    def _inputs(self) -> Iterator[tuple[Any, ...]]:
        for frame in map(copied, self._frames):  # a model may write to its input
            yield frame if isinstance(frame, tuple) else (frame,)

    def take_references(self) -> None:
        """This warms `optimize` up, and finds early that a metric is missing."""
        for earlier, later in itertools.pairwise(self._bar.over(self._references, "optimize")):
            if self._metric is None:
                check_comparable(earlier, later)

    def optimized_seconds(self) -> float:
        frames = self._bar.over(self._inputs(), "optimize")
        return statistics.fmean([_timed(self._optimized, inputs) for inputs in frames][1:])

    def measure(self, stream: Stream) -> Setting:
        """Errors come first, from the whole clip: any frame may be the first to need a kernel."""
        label = f"threshold {stream.threshold:.3g}, tolerance {stream.tolerance:.3g}"
        errors, works = [], []
        stream.reset()
        pairs = zip(self._inputs(), self._references, strict=True)
        for number, (inputs, reference) in enumerate(self._bar.over(pairs, label)):
            result = stream.forward(*inputs)
            if number:  # the first frame is taken whole
                works.append(work_of(stream._recomputed()))
                errors.append(self._error(result, reference))

        pictured = 1 + typical([each or 0.0 for each in works])
        seconds, picture = [], None
        stream.reset()
        for number, inputs in enumerate(self._bar.over(self._inputs(), label)):
            seconds.append(_timed(stream, inputs))
            if number == pictured:
                picture = picture_of(number, inputs, stream._recomputed())

        known = [each for each in works if each is not None]
        return Setting(
            threshold=stream.threshold,
            tolerance=stream.tolerance,
            seconds=statistics.fmean(seconds[1:]),
            speed_up=math.nan,  # until `optimize` has been timed again
            work=statistics.fmean(known) if known else None,
            error=sum(errors) / len(errors),
            worst_error=math.nan if any(map(math.isnan, errors)) else max(errors),
            _picture=picture,
        )

    def _error(self, result: Any, reference: Any) -> float:
        error = (self._metric or relative_error)(result, reference)
        try:
            return float(error)
        except (TypeError, ValueError, RuntimeError):
            kind = type(error).__name__
            raise TypeError(f"metric returned a {kind}, but must return one number") from None


def _timed(wrapper: Wrapper, inputs: tuple[Any, ...]) -> float:
    devices = {x.device for x in split(inputs)[0] if not (x.is_cpu or x.is_meta)}

    def now() -> float:
        for device in devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    started = now()
    wrapper.forward(*inputs)
    return now() - started


def _checked_length(frames: Iterable[tuple[Any, ...]]) -> int:
    length, kinds = 0, set()
    for inputs in frames:
        length += 1
        kinds.add(tuple((x.shape, x.dtype) for x in split(inputs)[0]))
        if len(kinds) > 1:
            raise ValueError("frames differ in shape or dtype, but must be of one video")
    if length < 2:
        raise ValueError(f"frames has {length} entries, but a sweep needs at least 2")
    return length


def _choices(name: str, given: Iterable[float]) -> list[float]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise TypeError(f"{name} is {given!r}, but must be a list of numbers")
    listed = given.tolist() if isinstance(given, torch.Tensor) else given
    choices = {non_negative(f"{name}[{n}]", each) for n, each in enumerate(listed)}
    if not choices:
        raise ValueError(f"{name} is empty, but must have at least one number")
    return sorted(choices)


def _other_arguments(stream: Stream) -> dict[str, Any]:
    """Those that every setting shares, and that a recommendation must therefore repeat."""
    arguments = {"layer_thresholds": stream.layer_thresholds, "exact": stream._exact}
    return {name: value for name, value in arguments.items() if value}
