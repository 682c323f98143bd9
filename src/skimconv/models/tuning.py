"""Finds per-layer thresholds for a stream that keep its error on sample frames within a bound."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from skimconv.compiler.graph import Graph
from skimconv.compiler.held import Held, changes_of
from skimconv.compiler.instruction import Context
from skimconv.compiler.stream_chain import stream_program
from skimconv.compiler.streaming import StreamProgram

_OCTAVES = 12  # of thresholds below a layer's largest input
_TRIALS = 5  # for each layer, each halving the octaves left


def tuned_thresholds(
    graph: Graph,
    context: Context,
    video: Sequence[list[Tensor]],
    threshold: float,
    tolerance: float,
    max_error: float,
) -> dict[str, float]:
    """Front to back, each layer gets the largest threshold that its share of the error allows.

    Only layers with a window get one, since only they spread a change.
    """

    def replay(layers: Mapping[str, float]) -> Iterator[StreamProgram]:
        return _replay(stream_program(graph, context, layers, tolerance), video, threshold)

    expected, sizes = [], {}
    for program in replay({}):
        expected.append([program.tensors[value].clone() for value in program.graph.outputs])
    for node, conv in program.graph.convolutions():
        if conv.geometry.taps > 1 and node.inputs[0] not in program.graph.inputs:
            sizes[node.name] = float(program.tensors[node.inputs[0]].float().abs().max())

    def error(thresholds: Mapping[str, float]) -> Iterator[float]:
        for trial, wanted in zip(replay(thresholds), expected, strict=True):
            yield from map(_distance, map(trial.tensors.__getitem__, trial.graph.outputs), wanted)

    chosen: dict[str, float] = {}
    for number, (name, size) in enumerate(sizes.items(), 1):
        allowed, low, high = max_error * number / len(sizes), -float(_OCTAVES), 0.0
        for _ in range(_TRIALS):
            middle = (low + high) / 2
            candidate = chosen | {name: size * 2**middle}
            if all(each <= allowed for each in error(candidate)):
                chosen, low = candidate, middle
            else:
                high = middle
    return chosen


def _distance(result: Tensor, expected: Tensor) -> float:
    wide = torch.float32 if result.is_mps else torch.float64  # Apple's GPUs have no float64
    return float((result.to(wide) - expected.to(wide)).abs().max()) if result.numel() else 0.0


def _replay(
    program: StreamProgram, video: Sequence[list[Tensor]], threshold: float
) -> Iterator[StreamProgram]:
    """The program after each frame."""
    frames, kind = [Held(x) for x in video[0]], program.context.selector.region
    program.restart([frame.tensor for frame in frames], None)
    yield program
    for inputs in video[1:]:
        program.advance(changes_of(frames, inputs, threshold, kind), None)
        yield program
