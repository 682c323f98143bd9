"""The executor under all three wrappers."""

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from skimconv.compiler import arena
from skimconv.compiler.graph import Convolution, Graph, Node, Value
from skimconv.compiler.graphed import Graphed, device_for_graphs
from skimconv.compiler.instruction import Context, Instruction
from skimconv.compiler.layouts import Layouts
from skimconv.compiler.store import new_arena
from skimconv.core import private
from skimconv.core.cache import Cache, lazy
from skimconv.core.collector import without_collections
from skimconv.core.problem import Mode
from skimconv.core.region import Region
from skimconv.jit.chain import Chain

# Makes an instruction's call, which it is given too, to time or to label it.
Watcher: TypeAlias = Callable[[Instruction, Callable[[], Any]], Any]

_COPY_CYCLES = 2.5  # for each element


class _Run:
    """Instructions that follow one another, and fill memory that exists before the first."""

    def __init__(self, instructions: list[Instruction], lasting: Mapping[Value, Tensor]) -> None:
        self._instructions, self._lasting = instructions, lasting
        values = (x for each in instructions for x in (each.node.output, *each.node.inputs))
        self.loose = [*dict.fromkeys(x for x in values if x not in lasting)]
        self._steps: Cache[Hashable, list[Chain | Instruction]] = Cache(8)

    def steps(self, machine: object, loose: list[Tensor]) -> list[Chain | Instruction]:
        """With these strides a plan launches the same every time, which spares it all Python."""
        key = machine, *map(Tensor.stride, loose)
        return self._steps.get(key) or self._steps.put(key, self._chained(loose))

    @without_collections()
    def _chained(self, loose: list[Tensor]) -> list[Chain | Instruction]:
        stand_ins = [x.new_empty_strided(x.shape, x.stride()) for x in loose]
        tensors = {**self._lasting, **dict(zip(self.loose, stand_ins, strict=True))}
        links = {
            each: each.launches(*(tensors[x] for x in (each.node.output, *each.node.inputs))) or ()
            for each in self._instructions
        }
        steps: list[Chain | Instruction] = []
        for is_chained, run in itertools.groupby(links, lambda each: bool(links[each])):
            if is_chained:
                steps.append(Chain([[link for each in run for link in links[each]]], stand_ins))
            else:
                steps += run
        return steps


class Program:
    """The caller keeps a dictionary of tensors by value, which `run` reads and extends."""

    graphed: Graphed | None = None

    def __init__(self, graph: Graph, context: Context) -> None:
        layouts = Layouts(graph, context)
        self.graph, self.context, self.direct = layouts.graph, context, layouts.direct
        nodes, self._places = self.graph.nodes, layouts.places
        self.instructions = [
            Instruction(node, context, node in layouts.filling)
            for node in nodes
            if node not in layouts.free
        ]
        # The outputs that a plan may allocate itself, which spares PyTorch's algorithms a copy.
        self.fresh = {
            node.output: (node.output.spec(False), node.output.spec(True))
            for node in nodes
            if node.output in self.direct
            and isinstance(node.operation, Convolution)
            and len(node.inputs) == 1
            and not (self._is_chained(node.output) and self._ends_a_chain(node))
            and not (context.mode is Mode.MASKED and context.selector.chains_regions)
        }
        kept, is_stream = self._kept(), context.mode is Mode.STREAM
        owners = {value: place.owner for value, place in self._places.items()}
        self._offsets = arena.offsets(nodes, owners, kept, is_stream)
        last = arena.last_reads([each.node for each in self.instructions], kept)
        self._released = dict(zip(self.instructions, last, strict=True))

    def _kept(self) -> Collection[Value]:
        """The values whose memory nothing else may take."""
        return {*self.graph.outputs}

    @lazy
    def estimated_seconds(self) -> float:
        return sum(each.estimated_seconds for each in self.instructions)

    def seconds_to_copy(self, values: Sequence[Value]) -> float:
        elements = sum(math.prod(each.shape) for each in values)
        return self.context.selector.machine().seconds(_COPY_CYCLES * elements)

    @lazy
    def _released_until(self) -> dict[Instruction, list[Value]]:
        found, pending = {}, list[Value]()
        for each, released in self._released.items():
            pending += (x for x in released if x not in self._places and x.constant is None)
            if not each.fills:
                found[each], pending = pending, []
        return found

    def released_until(self, instruction: Instruction) -> list[Value]:
        """For one with a loose result: the loose values last read since the one before it."""
        return self._released_until[instruction]

    def _is_chained(self, value: Value) -> bool:
        return self.context.mode is Mode.WHOLE and value.is_on_cpu

    def _ends_a_chain(self, conv: Node) -> bool:
        return conv.inputs[0] in self._places and not self.context.choice(conv).whole.allocates

    @lazy
    def _arenas(self) -> dict[torch.device, Tensor]:
        sizes: dict[Any, int] = {}
        for owner, start in self._offsets.items():
            sizes[owner.device] = max(sizes.get(owner.device, 0), start + arena.size_of(owner))
        with torch.inference_mode(False):
            if self.context.mode is Mode.STREAM:  # whose buffers outlive the call
                return {device: new_arena(device, size) for device, size in sizes.items()}
            return {
                each: self.context.store.arena(self, each, size) for each, size in sizes.items()
            }

    @lazy
    def buffers(self) -> dict[Value, Tensor]:
        """Of the values that have a place."""
        found = {}
        with torch.inference_mode(False):
            for value, (owner, like) in self._places.items():
                assert owner.device is not None
                start = self._offsets[owner] // like.itemsize + like.storage_offset()
                memory = self._arenas[owner.device].view(like.dtype)
                found[value] = memory.as_strided(value.shape, like.stride(), start)
        return found

    @lazy
    def _lasting(self) -> dict[Value, Tensor]:
        read = (x for node in self.graph.nodes for x in node.inputs)
        return self.buffers | {x: x.constant for x in read if x.constant is not None}

    @lazy
    def _schedule(self) -> list[tuple[_Run | Instruction, list[Value]]]:
        """With the loose values that each releases."""

        def joins_a_run(each: Instruction) -> bool:
            y = each.node.output
            return each.fills and self._is_chained(y) and y not in self.fresh

        schedule: list[tuple[_Run | Instruction, list[Value]]] = []
        for is_run, group in itertools.groupby(self.instructions, joins_a_run):
            for part in [[*group]] if is_run else [[each] for each in group]:
                released = [
                    x for each in part for x in self._released[each] if x not in self._lasting
                ]
                schedule.append((_Run(part, self._lasting) if is_run else part[0], released))
        return schedule

    @property
    def is_one_run(self) -> bool:
        """From its inputs straight into its outputs."""
        outputs = self.graph.outputs
        is_direct = len(self.direct) == len(outputs) and not self.fresh
        return is_direct and len(self._schedule) == 1 and isinstance(self._schedule[0][0], _Run)

    def as_chain(self, tensors: Mapping[Value, Tensor]) -> tuple[Chain, list[Value]] | None:
        """That run, if it is one chain on such inputs and outputs; and whose addresses it takes."""
        ((run, _),) = self._schedule
        assert isinstance(run, _Run)
        first, *rest = run.steps(self.context.selector.machine(), [tensors[x] for x in run.loose])
        return (first, run.loose) if isinstance(first, Chain) and not rest else None

    @lazy
    def device_for_graphs(self) -> torch.device | None:
        """Regions take about two more launches for each instruction."""
        is_whole = self.context.mode is Mode.WHOLE
        copied = [*self.graph.inputs, *(self.graph.outputs if is_whole else ())]
        launches = len(self.instructions) * (1 if is_whole else 3)
        return device_for_graphs(self.graph, copied, launches)

    def leave_arena(self) -> None:
        self.graphed = None
        for name in "_arenas", "buffers", "_lasting", "_schedule":
            vars(self).pop(name, None)

    def start(self, inputs: Sequence[Tensor]) -> dict[Value, Any]:
        return self._lasting | dict(zip(self.graph.inputs, inputs, strict=True))

    def run(
        self,
        tensors: dict[Value, Any],
        regions: Mapping[Value, Region | None] | None,
        watcher: Watcher | None,
    ) -> None:
        """Compute the values that have a region, or with None all of them in full."""
        in_runs = regions is None and watcher is None
        for each, released in self._schedule if in_runs else self._released.items():
            if isinstance(each, _Run):
                self._execute_run(each, tensors)
            elif regions is None:
                self.execute(each, tensors, None, watcher)
            elif each.node.output in regions:
                self.execute(each, tensors, regions[each.node.output], watcher)
            for value in released:
                tensors.pop(value, None)

    def _execute_run(self, run: _Run, tensors: dict[Value, Any]) -> None:
        loose = [tensors[value] for value in run.loose]
        addresses = array("q", map(Tensor.data_ptr, loose))
        for step in run.steps(self.context.selector.machine(), loose):
            if isinstance(step, Chain):
                step(addresses)
            else:
                self.execute(step, tensors, None, None)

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
        if watcher is None:
            result = instruction(*operands)
        else:
            result = watcher(instruction, functools.partial(instruction, *operands))
        if isinstance(result, Tensor):
            tensors[node.output] = result if fills else self._apart(result)
        else:
            tensors[node.output] = private.tree_map_only(Tensor, self._apart, result)

    def _apart(self, tensor: Tensor) -> Tensor:
        """A view of a buffer would change when the buffer is next used."""
        if tensor.is_sparse:
            return tensor
        memory = self._arenas.get(tensor.device)
        is_view = memory is not None and tensor.untyped_storage() is memory.untyped_storage()
        return tensor.clone() if is_view else tensor.resolve_conj().resolve_neg()
