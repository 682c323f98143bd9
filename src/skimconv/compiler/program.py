"""The executor under all three wrappers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from skimconv.compiler import buffers
from skimconv.compiler.graph import Conv, Fusable, Graph, Value
from skimconv.compiler.instruction import Context, Instruction
from skimconv.core import private
from skimconv.core.machine import Machine
from skimconv.core.problem import Mode
from skimconv.core.region import Region
from skimconv.jit.chain import Chain, Link

# Stands in for an instruction's call, to time or to label it.
Watcher: TypeAlias = Callable[..., Any]
_Schedule: TypeAlias = list[tuple[Instruction | Chain, list[Value]]]  # with what each releases


class Program:
    """The caller keeps a dictionary of tensors by value, which `run` reads and extends."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        self.instructions = [Instruction(node, context) for node in graph.nodes]
        uses, is_kept = graph.uses(), context.mode is Mode.STREAM
        filled = {each.node.output: each.node for each in self.instructions if each.fills}
        # The outputs that a kernel can write straight into the caller's tensor.
        self.direct = {
            value
            for value in graph.outputs
            if not is_kept and uses[value] == 1 and isinstance(filled.get(value), Fusable)
        }
        # Those that a plan may allocate itself, which spares PyTorch's algorithms a copy.
        self.fresh = {
            value: (value.spec(False), value.spec(True))
            for value in self.direct
            if isinstance(filled[value], Conv) and len(filled[value].inputs) == 1
        }
        released = buffers.last_reads(graph.nodes, uses if is_kept else graph.outputs)
        planar = buffers.planar_values(self.instructions) if context.mode is Mode.WHOLE else set()
        self.buffers = buffers.allocated(graph.nodes, filled.keys() - self.direct, released, planar)
        self._storages = {each.untyped_storage().data_ptr() for each in self.buffers.values()}
        self._one_by_one: _Schedule = list(zip(self.instructions, released, strict=True))
        self._chained: tuple[Machine, _Schedule] | None = None

    def start(self, inputs: Sequence[Tensor]) -> dict[Value, Any]:
        return self.buffers | dict(zip(self.graph.inputs, inputs, strict=True))

    def run(
        self,
        tensors: dict[Value, Any],
        regions: Mapping[Value, Region | None] | None,
        watcher: Watcher | None,
    ) -> None:
        """Compute the values that have a region, or with None all of them in full."""
        schedule = self._in_chains() if regions is None and watcher is None else self._one_by_one
        for each, released in schedule:
            if isinstance(each, Chain):
                each()
            elif regions is None:
                self.execute(each, tensors, None, watcher)
            elif each.node.output in regions:
                self.execute(each, tensors, regions[each.node.output], watcher)
            for value in released:
                tensors.pop(value, None)

    def _in_chains(self) -> _Schedule:
        """Between buffers a plan launches the same every time, which spares it all Python."""
        machine = self.context.selector.machine()
        if self._chained is None or self._chained[0] is not machine:
            links: dict[object, Sequence[Link]] = {
                each: self._launches(each) for each in self.instructions
            }
            schedule: _Schedule = []
            for is_chained, run in itertools.groupby(self._one_by_one, lambda e: bool(links[e[0]])):
                if is_chained:
                    schedule.append((Chain([link for each, _ in run for link in links[each]]), []))
                else:
                    schedule += run
            self._chained = machine, schedule
        return self._chained[1]

    def _launches(self, instruction: Instruction) -> Sequence[Link]:
        values = instruction.node.output, *instruction.node.inputs
        if not all(value in self.buffers for value in values):
            return ()
        return instruction.launches(*(self.buffers[value] for value in values)) or ()

    def execute(
        self,
        instruction: Instruction,
        tensors: dict[Value, Any],
        region: Region | None,
        watcher: Watcher | None,
    ) -> None:
        node, fills = instruction.node, instruction.fills
        if region is not None and fills and region.share == 0:
            return
        operands = region, tensors[node.output] if fills else None, *map(tensors.get, node.inputs)
        result = instruction(*operands) if watcher is None else watcher(instruction, *operands)
        if isinstance(result, Tensor):
            tensors[node.output] = result if fills else self._apart(result)
        else:
            tensors[node.output] = private.tree_map_only(Tensor, self._apart, result)

    def _apart(self, tensor: Tensor) -> Tensor:
        """A view of a buffer would change when the buffer is next used."""
        is_view = not tensor.is_sparse and tensor.untyped_storage().data_ptr() in self._storages
        return tensor.clone() if is_view else tensor
