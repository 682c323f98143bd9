"""Computes only what some positions of a graph's outputs depend on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from skimconv.backends.llvm.region.chained import ChainedRegion
from skimconv.compiler.chaining import RegionChain, joined
from skimconv.compiler.footprints import Move, computed_inputs, crossing, grains_of, regrained
from skimconv.compiler.graph import Graph, Value, View
from skimconv.compiler.instruction import Context, Instruction
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.regions import Crossing, crossings, is_empty, of_pixels, union, widened
from skimconv.core.cache import Cache, lazy
from skimconv.core.collector import without_collections
from skimconv.core.region import Region

_KEPT_LAYOUTS = 4
_REGION_SLOWNESS = 1.15  # of a pixel in a region, beside one of a whole map
_LEAST_NEED = 0.75  # of a program's work, for a whole one to be considered

# Where a whole program is quicker, the pixels of each input that matter; None for all.
Needs: TypeAlias = list[Region | None]


class MaskedProgram(Program):
    """Python takes the regions from node to node."""

    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph, context)
        self.grains = grains_of(self.graph, self.direct)

    def into_grain(self, output: Value) -> list[Move]:
        """From its mask."""
        return regrained(output.mask_shape, self.grains[output]) if output.is_map else []

    @lazy
    def _crossings(self) -> tuple[list[Crossing], list[list[tuple[Value, Crossing]]]]:
        kind = self.context.selector.region
        of_masks = [Crossing(self.into_grain(y), kind) for y in self.graph.outputs]
        return of_masks, [crossings(n, self.grains, kind, back=True) for n in self.graph.nodes]

    def run_masked(
        self,
        tensors: dict[Value, Any],
        marked: Sequence[Region | None],
        watcher: Watcher | None,
        whole: Callable[[], Program],
    ) -> Needs | None:
        """It does nothing, and says what is needed, if the `whole` program would be quicker."""
        (of_masks, of_nodes), regions = self._crossings, dict[Value, Region | None]()
        asked: dict[Value, list[Region | None]] = defaultdict(list)
        for y, region, cross in zip(self.graph.outputs, marked, of_masks, strict=True):
            if not is_empty(region):
                asked[y].append(region if y in self.direct else cross(region))
        for node, inputs in zip(self.graph.nodes[::-1], of_nodes[::-1], strict=True):
            if (y := node.output) in asked:
                region = union(asked.pop(y))
                regions[y] = of_pixels(region if y in self.direct else widened(region), y)
                for x, cross in inputs:
                    if x not in self.graph.inputs:
                        asked[x].append(cross(region))
        self.run(tensors, regions, watcher)
        return None


class ChainedMaskedProgram(MaskedProgram):
    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph, context)
        self._chains: Cache[Hashable, _MaskedChain] = Cache(_KEPT_LAYOUTS)

    def leave_arena(self) -> None:
        super().leave_arena()
        self._chains.clear()

    def run_masked(
        self,
        tensors: dict[Value, Any],
        marked: Sequence[Region | None],
        watcher: Watcher | None,
        whole: Callable[[], Program],
    ) -> Needs | None:
        given = (tensors[x].stride() for x in (*self.graph.inputs, *self.direct))
        key = self.context.selector.machine(), *given
        if (chain := self._chains.get(key)) is None:
            with torch.inference_mode(False), without_collections():
                chain = self._chains.put(key, _MaskedChain(self))
        try:
            return chain.run_masked(tensors, marked, watcher, whole)
        except BaseException:
            self._chains.pop(key, None)
            raise
        finally:
            chain.forget_tensors()


class _MaskedChain(RegionChain):
    """First all regions, from the outputs back; then the instructions."""

    def __init__(self, program: MaskedProgram) -> None:
        super().__init__(program)
        graph, grains, regions = program.graph, program.grains, dict[Value, ChainedRegion]()
        asked: dict[Value, list[tuple[ChainedRegion, Sequence[Move]]]] = defaultdict(list)
        self._masks = []
        for y in graph.outputs:
            self._masks.append(
                mask := self.recorder.blank(y.mask_shape if y.is_map else grains.get(y, [1]))
            )
            mask.recount()
            if y in grains:
                asked[y].append((mask, program.into_grain(y)))
        for node in graph.nodes[::-1]:
            if node.output not in asked:  # which happens to the parts of a constant
                asked[node.output].append((self.recorder.blank(grains[node.output]), []))
            regions[node.output] = region = joined(asked.pop(node.output))
            region.line_counts()  # here, since the instructions' sections may not run
            for number in computed_inputs(node):
                asked[node.inputs[number]].append((region, crossing(node, number, grains, True)))
        split = self.end_section()
        for each in program.instructions:
            self.add(each, regions[each.node.output])
        rest = self.end_section()
        self._read = [
            joined(asked[x]) if x in asked and x.suits_kernels else None for x in graph.inputs
        ]
        self.finish()
        self._finding, self._computing = range(split), range(split, rest)
        self._finding_reads = range(rest, len(self._sections))
        seconds: dict[ChainedRegion, float] = defaultdict(float)
        for each in program.instructions:
            seconds[regions[each.node.output]] += each.estimated_seconds
        self._seconds = [(r, _REGION_SLOWNESS / r.flags.numel(), s) for r, s in seconds.items()]

    def _leave_out(self, instruction: Instruction, tensors: dict[Value, Any]) -> None:
        """Later nodes may read it beyond their regions, so it needs memory."""
        y = instruction.node.output
        if isinstance(instruction.node.operation, View):
            self._program.execute(instruction, tensors, None, None)
        elif y.dtype is not None:
            tensors[y] = torch.empty(y.shape, dtype=y.dtype, device=y.device)

    def run_masked(
        self,
        tensors: dict[Value, Any],
        marked: Sequence[Region | None],
        watcher: Watcher | None,
        whole: Callable[[], Program],
    ) -> Needs | None:
        self.start(tensors)
        for mask, region in zip(self._masks, marked, strict=True):
            flags: Tensor = mask.flags
            flags.fill_(True) if region is None else flags.copy_(region.flags)
        self.run(self._finding, None)
        needed = sum(min(each.count * share, 1) * whole for each, share, whole in self._seconds)
        if needed > _LEAST_NEED * self._program.estimated_seconds:
            self.run(self._finding_reads, None)
            needs = [r.now() if r and r.count < r.flags.numel() else None for r in self._read]
            copied = [x for x, need in zip(self._program.graph.inputs, needs, strict=True) if need]
            copying = self._program.seconds_to_copy(copied)
            for y, region in zip(self._program.graph.outputs, marked, strict=True):
                share = (region and region.share) or 0
                copying += 2 * min(share, 1 - share) * self._program.seconds_to_copy([y])
            if needed > whole().estimated_seconds + copying:
                return [*needs]
        self.run(self._computing, watcher)
        return None
