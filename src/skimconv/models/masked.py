"""`Masked`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from skimconv.backends.llvm.rows import ActiveRows
from skimconv.models.graph import Graph, Value
from skimconv.models.runtime import outputs
from skimconv.models.runtime.program import Mode, Program
from skimconv.models.runtime.regions import Crossing, Region, union, widened
from skimconv.models.wrapper import Request, Wrapper, checked


class Masked(Wrapper):
    """`model` for inference, computing only what the masked positions of its output depend on.

    The weights are copied now, and `model`, which must be in evaluation mode, is never changed.
    """

    def __call__(self, *inputs: Any, mask: Any = None, out: Any = None, **named: Any) -> Any:
        """The model's result where `mask` is non-zero, and elsewhere 0 or what `out` held.

        A mask is `[*out]`, `[N, *out]` or `[N, 1, *out]`, of any dtype. With several outputs,
        `mask` and `out` mirror their structure, and a mask of None means in full.
        """
        return self._call(inputs, named, mask, out)

    def _planned(self, graph: Graph, backend: str) -> Program:
        return _MaskedProgram(graph, backend)

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        inputs, _, capture, backend, watcher = request
        if capture is None:
            return self._answer_in_pytorch(request, mask, out)
        values, structure = capture.graph.outputs, capture.trace.results
        masks, outs = checked(structure, values, inputs, mask, out)
        program: _MaskedProgram = self._program(capture, backend)
        tensors = program.start(inputs)
        outs = outputs.bind(program, tensors, outs, masks, inputs)
        regions = None if backend == "torch" else program.needed(masks)
        program.run(tensors, regions, watcher)
        for value, flags, target in zip(values, masks, outs, strict=True):
            if regions is None or value in regions:
                outputs.deliver(tensors[value], flags, target, backend)
        return structure.filled(outs)


class _MaskedProgram(Program):
    def __init__(self, graph: Graph, backend: str) -> None:
        super().__init__(graph, backend, Mode.MASKED)
        nodes = [] if backend == "torch" else graph.nodes[::-1]
        self._backward = [(node, Crossing(node, backward=True)) for node in nodes]

    def needed(self, masks: Sequence[Tensor | None]) -> dict[Value, Region]:
        """The region of each value that the masks depend on. A direct output's is exact."""
        asked: dict[Value, list[Region]] = defaultdict(list)
        for value, flags in zip(self.graph.outputs, masks, strict=True):
            if flags is None or not value.is_map:
                asked[value].append(None)
            elif (active := ActiveRows(flags)).count:
                asked[value].append(None if active.share == 1 else active)
        regions: dict[Value, Region] = dict.fromkeys(self.graph.inputs)
        for node, crossing in self._backward:
            if node.output not in asked:
                continue
            region = union(asked.pop(node.output))
            regions[node.output] = region if node.output in self.direct else widened(region)
            for number, value in enumerate(node.inputs):
                if value not in regions:  # the graph's inputs are there in full
                    is_crossed = number == 0 or node.is_global
                    asked[value].append(crossing(region) if is_crossed else region)
        return regions
