"""The plans between which a chain chooses for one node, by the size of its region."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from skimconv.backends.llvm.region.chained import ChainedRegion
from skimconv.backends.llvm.region.growth import Growth
from skimconv.compiler.footprints import Spread, regrained
from skimconv.compiler.instruction import Context, Instruction
from skimconv.core.layout import spec_of
from skimconv.core.operations import Formula, Normalisation, Operation, Reduction
from skimconv.core.plan import Algorithm, Choice, Cost, Plan
from skimconv.core.problem import Apply, Mode
from skimconv.jit.links import Branch, Call, Deferred, Link, Option

# Each algorithm keeps its own packed weights, so only the best at these shares are candidates.
_FEW, _SOME = 0.001, 0.25


class Way(NamedTuple):
    """What an option runs, for profiles."""

    plan: Plan[Any, Any, Any] | None
    is_whole: bool


class Step(NamedTuple):
    """`in_python` runs it, on a region or whole, for a plan that is more than launches."""

    instruction: Instruction
    out: Tensor
    inputs: Sequence[Tensor]
    in_python: Callable[[ChainedRegion | None], None]

    def links(self, plan: Plan[Any, Any, Any], region: ChainedRegion | None) -> Sequence[Link]:
        found = self.instruction.launches(self.out, *self.inputs, plan=plan, region=region)
        return [Call(lambda: self.in_python(region))] if found is None else found


def record_branch(
    step: Step, region: ChainedRegion, context: Context, keeps_the_rest: bool, taken: Tensor
) -> list[Way]:
    """The ways of its options. With `keeps_the_rest`, none writes beyond the region."""
    choice, y = step.instruction.choice_for(step.out, step.inputs), step.instruction.node.output
    whole, least = choice.whole, 1
    if y.is_map and region.flags.shape == y.mask_shape:
        needs_all = keeps_the_rest or whole.mixes
        if needs_all:  # and in a stream, a plan that mixes is careful only with a region
            least = region.flags.numel() + (context.mode is Mode.STREAM and whole.skips)
        found, operands = [], step.instruction.operands(step.inputs)
        for algorithm, cost in _candidates(choice, may_spill=not keeps_the_rest).items():
            plan = choice.plan_of(algorithm)
            if needs_all or plan.skips or plan.spills:
                option = region.option(
                    plan, cost, operands, functools.partial(step.links, plan, region)
                )
                found.append((option, Way(plan, not (plan.skips or plan.spills))))
    else:
        found = _as_pixels(step, region, context)
    everywhere = Option([Deferred(lambda: step.links(whole, None))], choice.seconds, (), least)
    options, ways = zip((everywhere, Way(whole, True)), *found, strict=True)
    region.recorder.links.append(Branch(region.counted(), options, taken))
    return [*ways]


def _candidates(choice: Choice[Any, Any], may_spill: bool) -> dict[Algorithm, Cost]:
    best = min(choice.costs, key=lambda each: choice.costs[each].whole)
    cost, plan, found = choice.costs[best], choice.whole, {}
    if plan.spills and may_spill:
        found[best] = cost._replace(fixed=max(cost.whole - cost.variable, 0) + _FEW * cost.whole)
    elif plan.skips:
        found[best] = cost
    others = choice.best_at(_FEW), *([] if found else [choice.best_at(_SOME)])
    return {each: choice.costs[each] for each in others} | found


def _along_channels(
    operation: object, grain: Sequence[int], shape: Sequence[int]
) -> tuple[Operation, int] | None:
    """The same for tensors whose channels are one axis of these; and which that is."""
    match operation:
        case Normalisation(dim=dim):
            return replace(operation, dim=1), dim
        case Reduction(dims=(dim,)):
            return replace(operation, dims=(1,)), dim
        case Formula() if shared := [dim for dim, size in enumerate(grain) if size == 1]:
            return operation, max(shared, key=lambda dim: shape[dim])
    return None


def _as_pixels(step: Step, region: ChainedRegion, context: Context) -> list[tuple[Option, Way]]:
    """Where views have moved or split the channels, the tensors are viewed as maps again."""
    grain, shape = (*region.flags.shape,), step.out.shape
    found = max(grain) > 1 and _along_channels(step.instruction.node.operation, grain, shape)
    if not found or len(shape) < 2:
        return []
    (operation, dim), maps = found, len(step.inputs) if isinstance(found[0], Formula) else 1
    out, *inputs = (
        x[(None,) * (len(shape) + 1 - x.ndim)].movedim(dim + 1, 1)
        for x in (step.out, *step.inputs[:maps])
    )
    inputs += step.inputs[maps:]
    choice = context.selector.choice(Apply(operation, (*map(spec_of, inputs),), spec_of(out)))
    plan = choice.plan_of(best := choice.best_at(_FEW))
    if not plan.skips or plan.allocates:
        return []
    for move in regrained(grain, (*shape[:dim], 1, *shape[dim + 1 :])):
        region = region.grown(Growth(*move)) if isinstance(move, Spread) else region
    links = functools.partial(region.launches_of, plan, inputs, out)
    return [(region.option(plan, choice.costs[best], inputs, links), Way(plan, False))]
