"""Keeps every value of a graph from frame to frame, and recomputes what a change reaches."""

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
    Shape,
    computed_inputs,
    crossing,
    grains_of,
    regrained,
)
from skimconv.compiler.graph import Graph, Node, Value
from skimconv.compiler.held import Held
from skimconv.compiler.holds import with_holds
from skimconv.compiler.instruction import Context
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.regions import crossings, is_empty, of_pixels, union, widened
from skimconv.core import memory
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.operations import GroupScaling, Hold, Operator, Reduction
from skimconv.core.region import Region
from skimconv.jit.links import Branch, Option

# For each element: to hold it, and what it costs that its memory is not reused while in cache.
_HOLD_CYCLES, _KEEPING_CYCLES = 2.7, 2.0
_NEGLIGIBLE_SECONDS = 30e-6  # too little to give up the activations for


def stream_program(
    graph: Graph, context: Context, thresholds: Mapping[str, float], tolerance: float = 0.0
) -> "StreamProgram":
    kind = ChainedStreamProgram if context.selector.chains_regions else StreamProgram
    return kind(with_holds(graph, thresholds, tolerance), context)


def _is_random(node: Node) -> bool:
    """It is drawn for every frame."""
    return isinstance(node.operation, Operator) and node.operation.is_random


class StreamProgram(Program):
    """Python takes the regions from node to node."""

    load = 0.0  # the estimated time of the latest `advance` over a whole program's, if it is known

    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph, context)
        self._kind = context.selector.region
        self._held: dict[Node, Held] = {}
        self._computed: dict[Node, Region | None] = {}
        self.tensors: dict[Value, Any] = {}

    @lazy
    def grains(self) -> dict[Value, Shape]:
        return grains_of(self.graph)

    def _kept(self) -> Collection[Value]:
        return self.graph.uses()

    @lazy
    def _forward(self) -> list[Any]:
        instructions = {each.node: each for each in self.instructions}
        return [
            (node, crossings(node, self.grains, self._kind, back=False), instructions.get(node))
            for node in self.graph.nodes
        ]

    def restart(self, frames: Sequence[Tensor], watcher: Watcher | None) -> None:
        """Compute everything. Later changes to `frames` are made in place."""
        self.tensors = tensors = self.start(frames)
        self._computed = dict.fromkeys(self.graph.nodes)
        for instruction in self.instructions:
            node = instruction.node
            if isinstance(node.operation, Hold):
                self._held[node] = Held(tensors[node.inputs[0]], is_frame=False)
                tensors[node.output] = self._held[node].tensor
            else:
                self.execute(instruction, tensors, None, watcher)

    def advance(self, changes: Mapping[int, Region | None], watcher: Watcher | None) -> None:
        """`changes` are by the numbers of the inputs that have any."""
        changed = {self.graph.inputs[n]: widened(region) for n, region in changes.items()}
        self._computed = {}
        for node, inputs, instruction in self._forward:
            regions = [cross(changed[x]) for x, cross in inputs if x in changed]
            regions = [None] if _is_random(node) else regions
            if not regions or is_empty(region := union(regions)):
                continue
            self._computed[node] = region
            if isinstance(hold := node.operation, Hold):
                x, held = self.tensors[node.inputs[0]], self._held[node]
                has_moved, region = held.follow(x, region, hold, self._kind)
                if not has_moved:
                    continue
            elif instruction is not None:
                self.execute(instruction, self.tensors, of_pixels(region, node.output), watcher)
            changed[node.output] = region

    def recomputed(self, conv: Node) -> Tensor | bool:
        """The flags of what the latest call had to compute, or whether that is all."""
        region = self._computed.get(conv)
        return conv in self._computed if region is None else region.flags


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
        return any(map(_is_random, self.graph.nodes))

    def restart(self, frames: Sequence[Tensor], watcher: Watcher | None) -> None:
        if (layouts := [x.stride() for x in frames]) != self._layouts:
            with torch.inference_mode(False), memory.without_collections():
                self._chain, self._layouts = _StreamChain(self), layouts
        self.tensors = self.start(frames)
        self._step(None, watcher)

    def advance(self, changes: Mapping[int, Region | None], watcher: Watcher | None) -> None:
        if not changes and not self._draws:
            self._chain.start(self.tensors)
            self.load = 0.0
            return
        self._step(changes, watcher)
        self.load = self._chain.load
        if self._chain.is_overdue:
            self._step(None, watcher)

    def _step(self, changes: Mapping[int, Region | None] | None, watcher: Watcher | None) -> None:
        layouts, self._layouts = self._layouts, None
        self._chain.step(self.tensors, changes, watcher)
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
            if _is_random(node) or not crossed:
                cause = recorder.whether(self._always if _is_random(node) else recorder.forced)
                crossed = [(cause, [*regrained((1,) * len(grains[y]), grains[y]), Flat(grains[y])])]
            self._changed[y] = self.computed[node] = region = joined(crossed)
            if node in instructions:
                self.add(instructions[node], region, self._own_links(node, region))
        self.finish()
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
        changes: Mapping[int, Region | None] | None,
        watcher: Watcher | None,
    ) -> None:
        """With None, everything has changed, and nothing is held."""
        self.start(tensors)
        self.recorder.forced.fill_(changes is None)
        for number, own in enumerate(self._inputs):
            if changes is not None and (region := changes.get(number)) is not None:
                own.flags.copy_(region.flags)
            else:
                own.flags.fill_(changes is None or number in changes)
        self.run(range(len(self._sections)), watcher)

    @property
    def is_overdue(self) -> bool:
        """Whether a map has faded so much that a pixel held earlier is now too far off."""
        return bool(self._overdue.item())

    @property
    def load(self) -> float:
        spent = float(self.chosen_seconds @ self._slowness) + self._delivery_seconds
        whole = self._program.estimated_seconds
        return (spent - _NEGLIGIBLE_SECONDS) / whole if whole else 0.0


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
