"""Runs each piece of a batch on one thread, so that no map passes between cores and none waits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from skimconv.compiler.fusion import fuse
from skimconv.compiler.graph import Graph
from skimconv.compiler.instruction import Context
from skimconv.compiler.pieces import in_pieces
from skimconv.compiler.program import Program
from skimconv.compiler.store import Store
from skimconv.jit import threads
from skimconv.jit.chain import run_apart

_LEAST_USE = 0.85  # of the threads, when the last pieces leave some idle


class Apart:
    def __init__(self, graph: Graph, context: Context, store_of: Callable[[int], Store]) -> None:
        """Each thread has a program, whose arena lies in the store of its number."""
        team, self._programs = threads.count(), list[Program]()
        with threads.alone():
            piece, context = in_pieces(graph, context)
            self._pieces = count = context.pieces
            if team > 1 and count >= _LEAST_USE * (count + -count % team):
                piece = fuse(piece, context)
                first = Program(piece, context._replace(store=store_of(0)))
                others = (context._replace(store=store_of(number)) for number in range(1, team))
                if first.is_one_run:
                    self._programs = [first, *(Program(piece, each) for each in others)]

    @property
    def applies(self) -> bool:
        return bool(self._programs)

    def run(self, inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> bool:
        """It does nothing, and says so, if some layer needs Python with these strides."""
        given, graph = (*inputs, *outs), self._programs[0].graph
        size = len(inputs[0]) // self._pieces
        firsts = dict(zip((*graph.inputs, *graph.outputs), (x[:size] for x in given), strict=True))
        with threads.alone():
            found = [each for program in self._programs if (each := program.as_chain(firsts))]
        if len(found) < len(self._programs):
            return False
        loose = [firsts[value] for value in found[0][1]]
        addresses = [
            [x.data_ptr() + piece * size * x.stride(0) * x.itemsize for x in loose]
            for piece in range(self._pieces)
        ]
        run_apart([chain for chain, _ in found], addresses)
        torch.autograd.graph.increment_version(outs)  # which the kernels do not do
        return True
