"""Launches the kernels that grow a mask through the windows of a layer."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from skimconv.backends.llvm.jit.kernel import Launch
from skimconv.backends.llvm.jit.tables import table
from skimconv.backends.llvm.kernels.grow import RUN, grow_across, grow_along
from skimconv.backends.llvm.plan import ceil_div
from skimconv.geometry import Spans

_TASK_BYTES = 1 << 16


class Growth:
    """For contiguous booleans of `shape`, [N, 1, *spatial], and the spans of each spatial axis."""

    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        self._passes: list[tuple[Launch, int, tuple[int, ...]]] = []
        sizes = list(shape)
        own: dict[str, object]
        for dim, axis in enumerate(spans, 2):
            sources, sizes[dim] = sizes[dim], len(axis.first)
            if np.array_equal(axis.first, np.arange(sources)) and (axis.count == 1).all():
                continue
            if dim + 1 < len(sizes):
                lines, length = math.prod(sizes[: dim + 1]), math.prod(sizes[dim + 1 :])
                variant, own = grow_across(), {"inner": length}
            else:
                lines, length = math.prod(sizes[:dim]), sizes[dim]
                variant, own = grow_along(), {"sliding": table(_sliding_runs(axis, sources))}
            chunk = ceil_div(_TASK_BYTES, length)
            launch = variant.prepare(
                firsts=table(axis.first),
                counts=table(axis.count),
                step=axis.step,
                sources=sources,
                targets=sizes[dim],
                lines=lines,
                chunk=chunk,
                **own,
            )
            self._passes.append((launch, ceil_div(lines, chunk), tuple(sizes)))

    def __call__(self, flags: Tensor) -> Tensor:
        """The grown mask; `flags` itself if every position reads only its own."""
        for launch, tasks, shape in self._passes:
            source, flags = flags, flags.new_empty(shape)
            launch(tasks, source=source, target=flags)
        return flags


def _sliding_runs(spans: Spans, sources: int) -> list[bool]:
    whole = len(spans.first) // RUN * RUN
    firsts, counts = (each[:whole].reshape(-1, RUN) for each in (spans.first, spans.count))
    is_inside = firsts[:, -1] + (counts[:, -1] - 1) * spans.step < sources
    return [*(is_inside & ((np.diff(firsts) == 1) & (np.diff(counts) == 0)).all(1)), False]
