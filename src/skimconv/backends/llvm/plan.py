"""What the CPU's plans share."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.rows import over_rows
from skimconv.backends.llvm.tiling import Tiling
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Apply, Conv, ConvInputs
from skimconv.core.region import Region
from skimconv.geometry import Phase
from skimconv.jit.kernel import Launch
from skimconv.jit.links import Counted, Link

P = TypeVar("P")
I = TypeVar("I")  # noqa: E741
Work: TypeAlias = tuple[Launch, int | Counted, dict[str, Any]]  # its tasks and open arguments

_LAUNCH_SECONDS = 35e-6
CHAINED_SECONDS = 6e-6  # in a model's chain
_REGION_SECONDS, _CHAINED_REGION_SECONDS = 40e-6, 1e-6  # counting and listing one
_CLEAR_CYCLES = 0.9  # for each element
_SCATTERED = 1.1  # the slowness of listed rows
_MOST_FETCHED_BYTES = 512  # of a row; beyond these the hardware's own prefetcher has caught on
_SHORT_AXIS = 16
_MOST_SORTED_ROWS = 1 << 17
_SORTED_TOGETHER = 768  # rows, whose inputs stay in L2 while their kinds take turns


def cost(conv: Conv, machine: Machine, cycles: float, once: float = 0, launches: int = 1) -> Cost:
    """Of a kernel whose `cycles` shrink with the region, and that spends `once` regardless."""
    each = CHAINED_SECONDS if conv.has_fixed_weights else _LAUNCH_SECONDS
    fixed, variable = launches * each + machine.seconds(once), machine.seconds(cycles)
    masking = launches * (_CHAINED_REGION_SECONDS if conv.has_fixed_weights else _REGION_SECONDS)
    if not conv.is_into:
        masking += machine.seconds(_CLEAR_CYCLES * conv.out.elements)
    return Cost(fixed + variable, fixed + masking, _SCATTERED * variable)


class Launches(Plan[P, I, Tensor]):
    """A plan that is nothing but launches. A subclass lists them in `work`."""

    def work(self, inputs: I, out: Tensor, region: Region | None) -> Iterator[Work]:
        """Each has run by the time that the next is asked for, unless they are for a chain."""
        raise NotImplementedError

    def run(self, inputs: I, out: Tensor | None, region: Region | None) -> Tensor:
        out = self.fresh(inputs, region) if out is None else out
        for launch, tasks, arguments in self.work(inputs, out, region):
            assert isinstance(tasks, int)
            launch(tasks, **arguments)
        return out

    def fresh(self, inputs: I, region: Region | None) -> Tensor:
        raise NotImplementedError

    def launches(
        self, inputs: I, out: Tensor, region: Region | None = None
    ) -> Sequence[Link] | None:
        return as_links(self.work(inputs, out, region), region)


def as_links(work: Iterable[Work], region: Region | None) -> list[Link]:
    links = ((launch.fixing(**arguments), tasks) for launch, tasks, arguments in work if tasks)
    return [*links] if region is None else region.among_own(links)


class KernelPlan(Launches[Conv, ConvInputs]):
    solves = Conv

    def fresh(self, inputs: ConvInputs, region: Region | None) -> Tensor:
        return self.problem.fresh(inputs.x, region is not None)


class ApplyPlan(Launches[Apply, Sequence[Tensor]]):
    solves = Apply

    def fresh(self, inputs: Sequence[Tensor], region: Region | None) -> Tensor:
        """For a node that has no buffer, since in the usual layout PyTorch would compute it."""
        assert region is None
        shape, strides, dtype = self.problem.out
        return inputs[0].new_empty_strided(shape, strides, dtype=dtype)


class PhaseLaunch:
    """A kernel of weight panels, prepared for the rows of one phase."""

    def __init__(
        self, phase: Phase, batch: int, tiling: Tiling, launch: Launch, threads: int
    ) -> None:
        self.phase, self._tiling, self._launch, self._threads = phase, tiling, launch, threads
        self._order, self._rows = by_border(phase, batch), batch * phase.rows
        self._wholes = [self._split(each, self._rows) for each in (False, True)]
        self._packing = phase.kernel_coordinates, tiling.width, tiling.panel_size

    def work(self, inputs: ConvInputs, out: Tensor, rows: Region | None, **more: Any) -> Work:
        x, weight, bias, _, residual, packed, _ = inputs
        tasks: int | Counted
        if rows is None:
            tasks, split = self._wholes[packed is not None]
            listed: dict[str, Any] = {"rows": self._order, "row_count": self._rows, **split}
        else:
            splitting = functools.partial(self._split, packed is not None)
            tasks, listed = over_rows(splitting, self._rows, rows, "row_count")
        if tasks == 0:
            return self._launch, 0, {}
        kept = None if packed is None else self._kept(weight, bias, packed)
        arguments = {
            "x": x,
            "weight": weight if kept is None else None,
            "bias": bias,
            "residual": residual,
            "out": out,
            "kept": kept,
            **listed,
            **more,
        }
        return self._launch, tasks, arguments

    def _split(self, is_packed: bool, count: int) -> tuple[int, dict[str, int]]:
        panels, rows, chunks, tasks = self._tiling.split(count, self._threads, is_packed)
        return tasks, {"chunk_rows": rows, "chunks": chunks, "slab_panels": panels}

    def _kept(self, weight: Tensor, bias: Tensor | None, packed: dict[Hashable, Tensor]) -> Tensor:
        """All panels, which a launch without rows packs. Only a first pass's have the bias."""
        tiling, key = self._tiling, (*self._packing, bias is None)
        if key not in packed:
            kept = weight.new_empty(tiling.panels * tiling.panel_size, dtype=wide_dtype(weight))
            unused = dict.fromkeys(
                (
                    "x",
                    "out",
                    "residual",
                    "rows",
                    "mask",
                    "fetched_bytes",
                    "gains",
                    "uneven",
                    "raised",
                )
            )
            sizes = {"row_count": 0, "chunk_rows": 0, "chunks": 1, "slab_panels": 1}
            self._launch.fixing(weight=weight, bias=bias, kept=kept, **unused, **sizes)(
                tiling.panels
            )
            packed[key] = kept
        return packed[key]


def fetched_bytes(x: TensorSpec) -> int:
    """How much of each row to prefetch where rows jump about, which hardware cannot foresee."""
    return 0 if x.is_planar else min(x.shape[1] * x.dtype.itemsize, _MOST_FETCHED_BYTES)


def by_border(phase: Phase, batch: int) -> Tensor | None:
    """All rows, ordered so that neighbours have the same taps on padding; None if not worth it.

    A tile skips only the taps that none of its rows has. On short axes most tiles of consecutive
    rows hold a border row, and a tenth to a third of their products would be with zeros.
    """
    is_short = len(phase.legs[-1].rows) <= _SHORT_AXIS and batch * phase.rows <= _MOST_SORTED_ROWS
    if not is_short or phase.padding_mode != "zeros" or phase.taps <= 1:
        return None
    kinds = np.zeros(batch, np.int64)
    for leg in phase.legs:
        starts = leg.origin + np.arange(len(leg.rows)) * leg.step
        low, high = np.sort([starts, starts + (len(leg.taps) - 1) * leg.reach], axis=0)
        overhang = np.minimum(low, 0) + np.maximum(high - (leg.size - 1), 0)
        distinct, kind = np.unique(overhang, return_inverse=True)
        kinds = np.add.outer(kinds * len(distinct), kind).ravel()
    if not kinds.any():
        return None
    return torch.from_numpy(np.lexsort([kinds, np.arange(len(kinds)) // _SORTED_TOGETHER]))
