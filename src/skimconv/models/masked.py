"""`Masked`."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.graphed import Results
from skimconv.compiler.instruction import Context
from skimconv.compiler.masking import ChainedMaskedProgram, MaskedProgram
from skimconv.compiler.program import Program
from skimconv.compiler.regions import exact_region, is_empty
from skimconv.core.private import eager
from skimconv.core.problem import Mode
from skimconv.core.region import Region
from skimconv.models import outputs
from skimconv.models.optimized import Optimized
from skimconv.models.wrapper import Request, Wrapper, masks_and_outs

_SIZES_WITH_REGIONS = 8
_MOST = 2 / 3  # from which on copying the rest twice is less than copying the mask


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

    def _start(self) -> None:
        super()._start()
        self._recent: dict[int, list[MaskedProgram]] = defaultdict(list)  # by lane

    def _planned(self, graph: Graph, context: Context) -> Program:
        if context.mode is Mode.WHOLE:
            return Program(graph, context)
        kind = ChainedMaskedProgram if context.selector.chains_regions else MaskedProgram
        return kind(graph, context)

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        inputs, _, _, outcome, selector, watcher, lane = request
        if (capture := outcome.capture) is None:
            return self._answer_uncaptured(request, mask, out)
        values, structure = capture.graph.outputs, capture.trace.results
        masks, given = masks_and_outs(structure, values, inputs, mask, out)
        marked = [exact_region(flags, selector.region) for flags in masks]
        if not any(marked):
            return structure.filled(self._whole(request, inputs, given))
        program: MaskedProgram = self._program(request, Mode.MASKED)
        _note_use(program, self._recent[lane])
        whole = functools.partial(self._planned_once, request, Mode.WHOLE)
        if (graphed := self._graphed(program, request)) is not None:
            work = functools.partial(_masked_results, program, whole)
            flags = [None if region is None else region.flags for region in marked]
            results, regions, _ = graphed.run(work, [*inputs, *flags])
            outs = [
                outputs.fresh(y, inputs, region is not None) if out is None else out
                for y, out, region in zip(values, given, regions, strict=True)
            ]
            return structure.filled([*map(outputs.deliver, results, outs, regions)])
        tensors = program.start(inputs)
        outs = outputs.bind(program, tensors, given, marked, inputs)
        if (needs := program.run_masked(tensors, marked, watcher, whole)) is not None:
            cleared = [*map(_cleared, inputs, needs)]
            return structure.filled(self._whole_under(request, cleared, outs, marked))
        for number, (value, region) in enumerate(zip(values, marked, strict=True)):
            if not is_empty(region):
                outs[number] = outputs.deliver(tensors[value], outs[number], region)
        return structure.filled(outs)

    def _whole_under(
        self,
        request: Request,
        inputs: list[Tensor],
        outs: list[Tensor],
        marked: list[Region | None],
    ) -> list[Tensor]:
        direct = [y if _is_most(region) else None for y, region in zip(outs, marked, strict=True)]
        with contextlib.ExitStack() as stack:
            for out, region in zip(direct, marked, strict=True):
                if out is not None:
                    stack.enter_context(_keeping_the_rest(out, region))
            results = self._whole(request, inputs, direct)
        return [*map(outputs.deliver, results, outs, marked)]


def _masked_results(
    program: MaskedProgram, whole: Callable[[], Program], operands: list[Any]
) -> Results:
    """From the inputs and then the masks. Outside its region a result is not even cleared."""
    graph, kind = program.graph, program.context.selector.region
    inputs, masks = operands[: len(graph.inputs)], operands[len(graph.inputs) :]
    marked, tensors = [exact_region(flags, kind) for flags in masks], program.start(inputs)
    tensors |= {y: outputs.fresh(y, inputs, False) for y in program.direct}
    program.run_masked(tensors, marked, None, whole)
    return Results([tensors[y] for y in graph.outputs], marked)


def _note_use(program: MaskedProgram, recent: list[MaskedProgram]) -> None:
    """The flags of a program's regions lie outside the arena, so only a few keep theirs."""
    if program not in recent:
        recent.append(program)
        if len(recent) > _SIZES_WITH_REGIONS:
            recent.pop(0).leave_arena()


def _is_most(region: Region | None) -> bool:
    """Whether it is quicker to write everything, and to put the rest back."""
    return region is None or (region.share or 0) > _MOST


@contextlib.contextmanager
def _keeping_the_rest(out: Tensor, region: Region | None) -> Iterator[None]:
    if region is None:
        yield
        return
    rest, kept = _rest_of(region), outputs.fresh(Value.like(out), [out], False)
    outputs.deliver(out, kept, rest)
    try:
        yield
    finally:
        outputs.deliver(kept, out, rest)


def _rest_of(region: Region) -> Region:
    return type(region)(~region.flags)


def _cleared(x: Tensor, needed: Region | None) -> Tensor:
    """Else a NaN or an outlier that no masked position depends on could spread to one."""
    if needed is None:
        return x
    copy = outputs.fresh(Value.like(x), [x], False).copy_(x)
    return outputs.deliver(x.new_zeros(()).expand_as(x), copy, _rest_of(needed))
