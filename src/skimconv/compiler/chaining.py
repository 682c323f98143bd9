"""A program as one chain that works out its own regions, and chooses its plans by their sizes."""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.region.chained import ChainedRegion, Recorder
from skimconv.backends.llvm.region.growth import passes
from skimconv.compiler.branches import Step, Way, record_branch
from skimconv.compiler.footprints import Flat, Move, Spread, Turn
from skimconv.compiler.graph import Value, View
from skimconv.compiler.instruction import Instruction
from skimconv.compiler.program import Program, Watcher
from skimconv.core.memory import without_collections
from skimconv.core.problem import Mode
from skimconv.jit.chain import Chain
from skimconv.jit.links import Branch, Call, Deferred, Link, Option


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


class RegionChain:
    """A subclass records the regions, `add`s each instruction with its own, and then `finish`es.

    An instruction's links are made when its region is first not empty, for the strides that its
    loose values have then.
    """

    def __init__(self, program: Program) -> None:
        self._program, self.recorder = program, Recorder()
        self._sections: list[list[Link]] = []
        self._steps: dict[int, tuple[Instruction, ChainedRegion]] = {}  # by section
        self._ways: dict[Instruction, list[Way]] = {}
        self._taken = np.zeros((len(program.instructions), 2))
        values = *program.graph.inputs, *(node.output for node in program.graph.nodes)
        self._numbers = {x: n for n, x in enumerate(x for x in values if x not in program.buffers)}
        self._addresses = array("q", [0]) * len(self._numbers)
        self._stand_ins: dict[Value, Tensor] = {}
        self._tensors: dict[Value, Any] = {}

    def add(
        self,
        instruction: Instruction,
        region: ChainedRegion,
        record: Callable[[Step, Tensor], list[Way]] | None = None,
    ) -> None:
        """`record` stands in for the choice between its plans."""
        own, taken = region.alone(), torch.from_numpy(self._taken[len(self._steps)])
        self.end_section()
        self._steps[len(self._sections)] = instruction, region

        def record_ways() -> None:
            node, program = instruction.node, self._program
            out, *inputs = map(self._operand, (node.output, *node.inputs))
            step = Step(instruction, out, inputs, functools.partial(self._in_python, instruction))
            ways = record(step, taken) if record else []
            keeps_the_rest = node.output in program.direct
            ways = ways or record_branch(step, own, program.context, keeps_the_rest, taken)
            self._ways[instruction] = ways

        if instruction.fills:
            links = [Deferred(without_collections()(lambda: self.recorder.recorded(record_ways)))]
            self._sections.append([Branch(region.counted(), [Option(links)])])
        else:
            self._sections.append([Call(functools.partial(self._return, instruction, region))])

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
        """For one whose result is loose. Where nothing needs that, any memory will do."""
        y, tensors, program = instruction.node.output, self._tensors, self._program
        like, is_masked = self._stand_ins.get(y), program.context.mode is Mode.MASKED
        if region.count or (is_masked and isinstance(instruction.node.operation, View)):
            program.execute(instruction, tensors, None, None)
        elif is_masked and like is not None:
            tensors[y] = like.new_empty_strided(like.shape, like.stride())
        elif is_masked:
            tensors[y] = y.dtype and torch.empty(y.shape, dtype=y.dtype, device=y.device)
        if like is not None:
            if tensors[y].stride() != like.stride():
                tensors[y] = like.new_empty_strided(like.shape, like.stride()).copy_(tensors[y])
            self._addresses[self._numbers[y]] = tensors[y].data_ptr()
        for value in program.released_until(instruction):
            tensors.pop(value, None)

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
    def estimated_seconds(self) -> float:
        """Of the plans that the latest call chose."""
        return float(self._taken[:, 1].sum())
