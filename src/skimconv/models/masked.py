"""`Masked`."""

from typing import Any

from torch import nn

from skimconv.compiler.graph import Graph
from skimconv.compiler.instruction import Context
from skimconv.compiler.masking import MaskedProgram
from skimconv.compiler.program import Program
from skimconv.compiler.regions import exact_region
from skimconv.core.private import eager
from skimconv.core.problem import Mode
from skimconv.models import outputs
from skimconv.models.optimized import Optimized
from skimconv.models.wrapper import Request, Wrapper, masks_and_outs


class Masked(Wrapper):
    """`model` for inference, computing only what the masked positions of its output depend on.

    The weights are copied now, and `model`, which must be in evaluation mode, is never changed.
    `exact` and `strict` are as for `optimize`.
    """

    _mode = Mode.MASKED

    @eager
    def forward(self, *inputs: Any, mask: Any = None, out: Any = None, **named: Any) -> Any:
        """The model's result where `mask` is non-zero, and elsewhere 0 or what `out` held.

        A mask is `[*out]`, `[N, *out]` or `[N, 1, *out]`, of any dtype. With several outputs,
        `mask` and `out` mirror their structure, and a mask of None means in full.
        """
        return self._call(inputs, named, mask, out)

    def _part(self, module: nn.Module) -> Wrapper:
        """Nothing says what the code after it reads, so it runs in full."""
        return Optimized._as_part(module, self._exact, self._captures.store)

    def _planned(self, graph: Graph, context: Context) -> Program:
        return MaskedProgram(graph, context)

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        inputs, _, _, outcome, selector, watcher = request
        if (capture := outcome.capture) is None:
            return self._answer_uncaptured(request, mask, out)
        values, structure = capture.graph.outputs, capture.trace.results
        masks, outs = masks_and_outs(structure, values, inputs, mask, out)
        program: MaskedProgram = self._program(capture, selector)
        tensors = program.start(inputs)
        marked = [exact_region(flags, selector.region) for flags in masks]
        outs = outputs.bind(program, tensors, outs, marked, inputs)
        regions = program.needed(marked)
        program.run(tensors, regions, watcher)
        for number, value in enumerate(values):
            if value in regions:
                outs[number] = outputs.deliver(tensors[value], outs[number], marked[number])
        return structure.filled(outs)
