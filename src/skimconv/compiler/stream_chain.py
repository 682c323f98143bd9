"""A stream as one chain, which works out its regions, holds its maps and delivers its results."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.region.chained import ChainedRegion
from skimconv.backends.llvm.region.hold import Holder
from skimconv.compiler.branches import Step, Way
from skimconv.compiler.chaining import OwnLinks, RegionChain, joined
from skimconv.compiler.footprints import (
    Flat,
    computed_inputs,
    crossing,
    regrained,
)
from skimconv.compiler.graph import Graph, Node, Value
from skimconv.compiler.holds import with_holds
from skimconv.compiler.instruction import Context, Instruction
from skimconv.compiler.program import Watcher
from skimconv.compiler.streaming import Changes, StreamProgram, is_drawn
from skimconv.core.cache import lazy
from skimconv.core.collector import without_collections
from skimconv.core.machine import Machine
from skimconv.core.operations import COPY, GroupScaling, Hold, Reduction
from skimconv.jit.links import Branch, Call, Deferred, Link, Option

# For each element: to hold it, and what it costs that its memory is not reused while in cache.
_HOLD_CYCLES, _KEEPING_CYCLES = 2.7, 2.0
_NEGLIGIBLE_SECONDS = 30e-6  # too little to give up the activations for


def stream_program(
    graph: Graph, context: Context, thresholds: Mapping[str, float], tolerance: float = 0.0
) -> StreamProgram:
    kind = ChainedStreamProgram if context.selector.chains_regions else StreamProgram
    return kind(with_holds(graph, thresholds, tolerance), context)


class ChainedStreamProgram(StreamProgram):
    _chain: "_StreamChain"
    _layouts: list[tuple[int, ...]] | None = None  # of the frames that the chain is good for

    def _kept(self) -> Collection[Value]:
        """All but the new values that only a hold reads, and only where they were just written."""
        uses, filling = self.graph.uses(), [each.node for each in self.instructions if each.fills]
        filled = {node.output for node in filling}
        compared = {node.inputs[0] for node in filling if isinstance(node.operation, Hold)} & filled
        return uses.keys() - {
            x for x in compared if uses[x] == 1 and self.grains[x] == x.mask_shape
        }

    @lazy
    def _draws(self) -> bool:
        return any(map(is_drawn, self.graph.nodes))

    def restart(
        self, frames: Sequence[Tensor], watcher: Watcher | None, outs: Sequence[Tensor] = ()
    ) -> None:
        if (layouts := [x.stride() for x in frames]) != self._layouts:
            with torch.inference_mode(False), without_collections():
                self._chain, self._layouts = _StreamChain(self), layouts
        self.tensors = self.start(frames)
        self._step(None, watcher, outs)

    def advance(
        self, changes: Changes, watcher: Watcher | None, outs: Sequence[Tensor] = ()
    ) -> None:
        self._step(changes, watcher, outs)
        self.load = self._chain.load if changes or self._draws else 0.0
        if self._chain.is_overdue:
            self._step(None, watcher, outs)

    def _step(
        self, changes: Changes | None, watcher: Watcher | None, outs: Sequence[Tensor]
    ) -> None:
        layouts, self._layouts = self._layouts, None
        is_idle = changes is not None and not changes and not self._draws
        if not self._chain.step(self.tensors, changes, is_idle, watcher, outs):
            self._deliver(outs)
        self._layouts = layouts

    def recomputed(self, conv: Node) -> Tensor | bool:
        region = self._chain.computed[conv]
        return region.count > 0 and region.flags


class _StreamChain(RegionChain):
    def __init__(self, program: StreamProgram) -> None:
        super().__init__(program)
        graph, grains, recorder = program.graph, program.grains, self.recorder
        self._overdue, self._always = recorder.total(), recorder.new_counter(1)
        self._inputs = [recorder.blank(grains[x]) for x in graph.inputs]
        self._changed = dict(zip(graph.inputs, self._inputs, strict=True))
        self.computed: dict[Node, ChainedRegion] = {}
        for each in self._inputs:
            each.recount()
        instructions = {each.node: each for each in program.instructions}
        for node in graph.nodes:
            numbers, y = computed_inputs(node), node.output
            crossed = [
                (self._changed[node.inputs[n]], crossing(node, n, grains, False)) for n in numbers
            ]
            if is_drawn(node) or not crossed:
                cause = recorder.whether(self._always if is_drawn(node) else recorder.forced)
                crossed = [(cause, [*regrained((1,) * len(grains[y]), grains[y]), Flat(grains[y])])]
            self._changed[y] = self.computed[node] = region = joined(crossed)
            if node in instructions:
                self.add(instructions[node], region, self._own_links(node, region))
        self._computing, weak = self.end_section(), self._weak_self
        self.recorder.links.append(Deferred(lambda: weak._delivery()))  # noqa: PLW0108
        self._outs: Sequence[Tensor] = ()
        self._out_layouts: list[object] = []
        self.finish()
        # NumPy's calls take a third of the time of PyTorch's.
        self._forced, self._is_overdue = recorder.forced.numpy(), self._overdue.numpy()
        self._input_flags = [each.flags.numpy() for each in self._inputs]
        machine = program.context.selector.machine()
        self._slowness = np.ones(len(program.instructions))
        for number, step in enumerate(program.instructions):
            if step.estimated_seconds:
                keeping = machine.seconds(_KEEPING_CYCLES * math.prod(step.node.output.shape))
                self._slowness[number] += keeping / step.estimated_seconds
        self._delivery_seconds = program.seconds_to_copy(graph.outputs)

    def _own_links(self, node: Node, region: ChainedRegion) -> OwnLinks | None:
        """For the nodes that keep more than their result."""
        operation, x = node.operation, node.inputs[0] if node.inputs else node.output
        if isinstance(operation, Hold):
            holder = Holder(region.alone(), operation, self._overdue)
            self._changed[node.output] = holder.changed
            return functools.partial(_record_hold, holder, self._program.context.selector.machine())
        is_pooling = isinstance(operation, Reduction | GroupScaling) and x in self._program.buffers
        if is_pooling and x.is_map and self._changed[x].flags.shape == x.mask_shape:
            return functools.partial(_record_sums, self._changed[x].alone())
        return None

    def step(
        self,
        tensors: dict[Value, Any],
        changes: Changes | None,
        is_idle: bool,
        watcher: Watcher | None,
        outs: Sequence[Tensor],
    ) -> bool:
        """With None, everything has changed, and nothing is held.

        It says whether it wrote `outs`, which it does in the layouts that it first met.
        """
        self.start(tensors)
        self._forced[0] = changes is None
        for number, flags in enumerate(() if is_idle else self._input_flags):
            if changes is not None and (region := changes.get(number)) is not None:
                flags[...] = region.flags.numpy()
            else:
                flags.fill(changes is None or number in changes)
        layouts: list[object] = [(out.stride(), out.is_neg()) for out in outs]
        self._out_layouts = self._out_layouts or layouts
        self._outs = outs if layouts == self._out_layouts else ()
        for number, out in enumerate(self._outs, len(self._numbers)):
            self._addresses[number] = out.data_ptr()
        try:
            self.run(range(self._computing * is_idle, self._computing + bool(self._outs)), watcher)
            return bool(self._outs)
        finally:
            self._outs = ()

    def _delivery(self) -> list[Link]:
        program, weak, links = self._program, self._weak_self, list[Link]()
        for number, (y, out) in enumerate(zip(program.graph.outputs, self._outs, strict=True)):
            found = None
            if y in program.buffers and y.is_float and not out.is_neg():
                target = self._chain.stand_in(len(self._numbers) + number, out)
                copying = Instruction(Node(COPY, [y], y), program.context, fills=True)
                found = copying.launches(target, program.buffers[y])
            links += found or [Call(functools.partial(_copy_out, weak, y, number))]
        return links

    @property
    def is_overdue(self) -> bool:
        """Whether a map has faded so much that a pixel held earlier is now too far off."""
        return bool(self._is_overdue[0])

    @property
    def load(self) -> float:
        spent = float(self.chosen_seconds @ self._slowness) + self._delivery_seconds
        whole = self._program.estimated_seconds
        return (spent - _NEGLIGIBLE_SECONDS) / whole if whole else 0.0


def _copy_out(chain: _StreamChain, y: Value, number: int) -> None:
    chain._outs[number].copy_(chain._tensors[y])


def _record_hold(holder: Holder, machine: Machine, step: Step, taken: Tensor) -> list[Way]:
    recorder, count = holder.compared.recorder, holder.compared.counted()
    links = recorder.recorded(lambda: holder.record(step.inputs[0], step.out, machine))
    option = Option(links, 0.0, [(count, machine.seconds(_HOLD_CYCLES * step.out.shape[1]))])
    recorder.links.append(Branch(count, [option], taken))
    return [Way(None, False)]


def _record_sums(changed: ChainedRegion, step: Step, taken: Tensor) -> list[Way]:
    choice = step.instruction.choice_for(step.out, step.inputs)
    if (links := choice.whole.updates(step.inputs, step.out, changed)) is None:
        return []
    option = Option(links, 0.0, [(changed.counted(), choice.seconds / changed.flags.numel())])
    changed.recorder.links.append(Branch(changed.counted(), [option], taken))
    return [Way(choice.whole, True)]
