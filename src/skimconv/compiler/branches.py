"""The plans between which a chain chooses for one node, by the size of its region."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from skimconv.backends.llvm.region.chained import ChainedRegion
from skimconv.compiler.instruction import Instruction
from skimconv.core.plan import Algorithm, Choice, Cost, Plan
from skimconv.core.problem import Mode
from skimconv.jit.links import Branch, Call, Deferred, Link, Option

# Each algorithm keeps its own packed weights, so only the best at these shares are candidates.
_FEW, _SOME = 0.001, 0.25


class Way(NamedTuple):
    plan: Plan[Any, Any, Any] | None
    is_whole: bool


class Step(NamedTuple):
    """`in_python` runs it, on a region or whole, for a plan that is more than launches."""

    instruction: Instruction
    out: Tensor
    inputs: Sequence[Tensor]
    in_python: Callable[[ChainedRegion | None], None]


def _candidates(choice: Choice[Any, Any], may_spill: bool) -> dict[Algorithm, Cost]:
    best = min(choice.costs, key=lambda each: choice.costs[each].whole)
    cost, plan, found = choice.costs[best], choice.whole, {}
    if plan.spills and may_spill:
        found[best] = cost._replace(fixed=max(cost.whole - cost.variable, 0) + _FEW * cost.whole)
    elif plan.skips:
        found[best] = cost
    others = choice.best_at(_FEW), *([] if found else [choice.best_at(_SOME)])
    return {each: choice.costs[each] for each in others} | found


def record_branch(
    step: Step, region: ChainedRegion, mode: Mode, keeps_the_rest: bool, taken: Tensor
) -> list[Way]:
    """The ways of its options. With `keeps_the_rest`, none writes beyond the region."""
    instruction, out, inputs, in_python = step
    choice, y = instruction.choice_for(out, inputs), instruction.node.output
    operands = instruction.operands(inputs)

    def links(plan: Plan[Any, Any, Any], within: ChainedRegion | None) -> Sequence[Link]:
        found = instruction.launches(out, *inputs, plan=plan, region=within)
        return [Call(lambda: in_python(within))] if found is None else found

    ways, options, whole = [Way(choice.whole, True)], list[Option](), choice.whole
    is_by_pixels = y.is_map and region.flags.shape == y.mask_shape
    needs_all = is_by_pixels and (keeps_the_rest or whole.mixes)
    least = region.flags.numel() if needs_all else 1
    least += mode is Mode.STREAM and needs_all and whole.skips  # only with a region is it careful
    options.append(Option([Deferred(lambda: links(whole, None))], choice.seconds, (), least))
    for algorithm, cost in _candidates(choice, not keeps_the_rest).items() if is_by_pixels else ():
        plan = choice.plan_of(algorithm)
        if needs_all or plan.skips or plan.spills:
            ways.append(Way(plan, not (plan.skips or plan.spills)))
            options.append(
                region.option(plan, cost, operands, functools.partial(links, plan, region))
            )
    region.recorder.links.append(Branch(region.counted(), options, taken))
    return ways
