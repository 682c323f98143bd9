"""A program as one chain that works out its own regions, and chooses its plans by their sizes."""

import functools
import math
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.region.chained import ChainedRegion, Recorder
from skimconv.backends.llvm.region.growth import passes
from skimconv.compiler.branches import Step, Way, record_branch
from skimconv.compiler.footprints import Flat, Move, Spread, Turn
from skimconv.compiler.graph import Value
from skimconv.compiler.instruction import Instruction
from skimconv.compiler.program import Program, Watcher
from skimconv.core.collector import without_collections
from skimconv.jit.chain import Chain
from skimconv.jit.links import Branch, Call, Deferred, Link, Option

# Records a branch in place of a node's choice between its plans; or nothing, and gives no ways.
OwnLinks: TypeAlias = Callable[[Step, Tensor], list[Way]]


def _moved(region: ChainedRegion, moves: Sequence[Move]) -> ChainedRegion:
    for move in moves:
        if isinstance(move, Flat):
            region = region.reshaped(move.shape)
        elif isinstance(move, Turn):
            region = region.permuted(move.order)
        elif math.prod(move.target) == 1:
            region = region.recorder.whether(region.counted())
        else:
            region = region.spread(passes(*move))
    return region


def joined(crossed: Sequence[tuple[ChainedRegion, Sequence[Move]]]) -> ChainedRegion:
    """The union of regions, each after its moves. A last growth takes in the union so far."""

    def grows_last(moves: Sequence[Move]) -> bool:
        last = moves[-2] if len(moves) > 1 else None
        return isinstance(last, Spread) and (last.target,) == moves[-1] and max(last.target) > 1

    result, taken = None, set()
    for region, moves in sorted(crossed, key=lambda each: grows_last(each[1])):
        if result is not None and grows_last(moves) and isinstance(last := moves[-2], Spread):
            result = _moved(region, moves[:-2]).spread(passes(*last), result)
        elif (own := _moved(region, moves)).counted() not in taken:
            taken.add(own.counted())
            result = own if result is None else own.spread(passes(own.flags.shape, []), result)
    assert result is not None
    return result


def _with_strides(x: Tensor, like: Tensor) -> Tensor:
    if x.stride() == like.stride():
        return x
    result = like.new_empty_strided(like.shape, like.stride())
    once = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    result[once] = x[once]
    return result


class RegionChain:
    """A subclass records the regions, `add`s each instruction with its own, and then `finish`es.

    An instruction's links are made when its region is first not empty, for the strides that its
    loose values have then. An interrupt may leave them half made, so drop a chain that raises.

    Links refer to it weakly, as it does to its program, so that the arena is freed with that.
    """

    def __init__(self, program: Program) -> None:
        self._program: Program = weakref.proxy(program)
        self._weak_self: Any = weakref.proxy(self)
        self.recorder = Recorder()
        self._sections: list[list[Link]] = []
        self._steps: dict[int, tuple[Instruction, ChainedRegion]] = {}  # by section
        self._ways: dict[Instruction, list[Way]] = {}
        self._taken = np.zeros((len(program.instructions), 2))
        values = *program.graph.inputs, *(node.output for node in program.graph.nodes)
        self._numbers = {x: n for n, x in enumerate(x for x in values if x not in program.buffers)}
        self._addresses = array("q", [0]) * (len(self._numbers) + len(program.graph.outputs))
        self._stand_ins: dict[Value, Tensor] = {}
        self._tensors: dict[Value, Any] = {}

    def add(
        self,
        instruction: Instruction,
        region: ChainedRegion,
        record: OwnLinks | None = None,
    ) -> None:
        own, taken = region.alone(), torch.from_numpy(self._taken[len(self._steps)])
        self.end_section()
        self._steps[len(self._sections)] = instruction, region

        weak = self._weak_self
        if instruction.fills:
            links = [Deferred(lambda: weak._branch(instruction, own, record, taken))]
            self._sections.append([Branch(region.counted(), [Option(links)])])
        else:
            self._sections.append([Call(lambda: weak._return(instruction, region))])

    @without_collections()
    def _branch(
        self,
        instruction: Instruction,
        region: ChainedRegion,
        record: OwnLinks | None,
        taken: Tensor,
    ) -> list[Link]:
        node, program, weak = instruction.node, self._program, self._weak_self
        out, *inputs = map(self._operand, (node.output, *node.inputs))
        step = Step(instruction, out, inputs, lambda within: weak._in_python(instruction, within))

        def record_ways() -> None:
            ways = record(step, taken) if record else []
            keeps_the_rest = node.output in program.direct
            ways = ways or record_branch(step, region, program.context, keeps_the_rest, taken)
            self._ways[instruction] = ways

        return self.recorder.recorded(record_ways)

    def end_section(self) -> int:
        """The number of the next."""
        self._sections.append(self.recorder.links)
        self.recorder.links = []
        return len(self._sections)

    def finish(self) -> None:
        self.end_section()
        self._chain = Chain(self._sections)

    def _operand(self, value: Value) -> Tensor:
        if value in self._numbers and value not in self._stand_ins:
            self._stand_ins[value] = self._chain.stand_in(
                self._numbers[value], self._tensors[value]
            )
            self._addresses[self._numbers[value]] = self._tensors[value].data_ptr()
        found: Tensor = self._stand_ins[value] if value in self._numbers else self._tensors[value]
        return found

    def _in_python(self, instruction: Instruction, region: ChainedRegion | None) -> None:
        self._program.execute(instruction, self._tensors, region and region.now(), None)

    def _return(self, instruction: Instruction, region: ChainedRegion) -> None:
        """For one whose result is loose."""
        y, tensors = instruction.node.output, self._tensors
        if region.count:
            self._program.execute(instruction, tensors, None, None)
        else:
            self._leave_out(instruction, tensors)
        if (like := self._stand_ins.get(y)) is not None:
            tensors[y] = _with_strides(tensors[y], like)
            self._addresses[self._numbers[y]] = tensors[y].data_ptr()
        for value in self._program.released_until(instruction):
            tensors.pop(value, None)

    def _leave_out(self, instruction: Instruction, tensors: dict[Value, Any]) -> None:
        """For one with a loose result and an empty region. By default the last result stays."""

    def start(self, tensors: dict[Value, Any]) -> None:
        self.recorder.start()
        self._taken.fill(0)
        self._tensors = tensors
        for value in self._stand_ins.keys() & tensors.keys():
            self._addresses[self._numbers[value]] = tensors[value].data_ptr()

    def forget_tensors(self) -> None:
        self._tensors = {}

    def run(self, sections: range, watcher: Watcher | None) -> None:
        if watcher is None:
            self._chain(self._addresses, sections)
            return
        rows = {section: row for row, section in enumerate(self._steps)}
        for section in sections:
            if section not in rows or not self._steps[section][1].count:
                self._chain(self._addresses, range(section, section + 1))
            else:
                step = functools.partial(self._run_noting, section, rows[section])
                watcher(self._steps[section][0], step)

    def _run_noting(self, section: int, row: int) -> None:
        self._chain(self._addresses, range(section, section + 1))
        (instruction, region), number = self._steps[section], int(self._taken[row, 0])
        if number:
            instruction.plan, is_whole = self._ways[instruction][number - 1]
            instruction.computed = None if is_whole else region

    @property
    def chosen_seconds(self) -> np.ndarray:
        """For each instruction, the estimate of the plan that the latest call chose."""
        return self._taken[:, 1]
