"""A node as a problem for the selector, and the plans that have been chosen for it."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch.functions import function_of
from skimconv.compiler.graph import Convolution, InTurn, Node, Value, View, viewed
from skimconv.compiler.store import Store
from skimconv.core import problem
from skimconv.core.cache import Cache, lazy
from skimconv.core.layout import TensorSpec, dense_spec, spec_of
from skimconv.core.operations import (
    COPY,
    Dequantize,
    Hold,
    Operator,
    Quantize,
    Restripe,
    is_per_pixel,
)
from skimconv.core.plan import Choice, Plan
from skimconv.core.problem import Apply, ConvInputs, Mode
from skimconv.core.quantization import IntegerWeight
from skimconv.core.region import Region
from skimconv.jit.links import Link
from skimconv.select import Selector

MOST_PRUNED_DENSITY = 0.6  # above it no shape gains, so the pattern is not even built


class Context(NamedTuple):
    """For whom a graph is fused and planned."""

    selector: Selector
    mode: Mode
    exact: bool
    store: Store
    given: Collection[Value] = ()  # the graph's inputs, which are never stale
    pieces: int = 1  # of a call's batch, for each of which the graph runs

    def is_pruned(self, conv: Convolution) -> bool:
        shape, groups = conv.weights.weight.shape, conv.geometry.groups
        is_sparse = 0 < conv.weights.nonzeros <= MOST_PRUNED_DENSITY * math.prod(shape)
        inputs = shape[0] if conv.geometry.transposed else shape[1] * groups
        return is_sparse and self.selector.has_kernels and not groups == inputs > 1

    def nonzero_words(self, conv: Convolution) -> int | None:
        """Of a pruned weight; for 16-bit floats, as if its zeros lay at random."""
        weights = conv.weights
        if not self.is_pruned(conv) or conv.geometry.transposed:
            return None
        if conv.steps is not None:
            return weights.nonzero_runs
        density = weights.nonzeros / math.prod(weights.weight.shape)
        return round(weights.nonzeros * (1 - density / 2 * (weights.weight.dtype.itemsize == 2)))

    def fills(self, node: Node) -> bool:
        """Whether its result is written into a buffer, where a region leaves the rest as it is."""
        operation, has_regions = node.operation, self.mode is not Mode.WHOLE
        if node.is_convolution:
            return self.selector.has_kernels or has_regions
        if isinstance(operation, Hold | View):
            return isinstance(operation, Hold) and self.selector.chains_regions
        can_gather = has_regions and self.selector.region.counts_on_host
        if can_gather and node.output.is_map and is_per_pixel(operation):
            return True
        return not isinstance(operation, Operator) and not self.choice(node).whole.allocates

    def choice(
        self,
        node: Node,
        inputs: Sequence[TensorSpec] = (),
        out: TensorSpec | None = None,
        is_fresh: bool = False,
    ) -> Choice[Any, Any]:
        """For inputs and a result with these specs; by default all maps are channels-last."""
        inputs = inputs or [x.spec(channels_last=True) for x in node.inputs]
        out = out or node.output.spec(len(inputs[0].shape) > 2 and inputs[0].is_channels_last)
        if len(node.parts) == 1:
            return self.selector.choice(self._problem(node, inputs, out, is_fresh))
        specs = node.by_part(inputs, lambda x: x.spec(channels_last=True))
        outs = [*(each[0] for each in specs[1:]), out]
        return self.selector.choice(problem.Fused((*map(self._problem, node.parts, specs, outs),)))

    def _problem(
        self, node: Node, inputs: Sequence[TensorSpec], out: TensorSpec, is_fresh: bool = False
    ) -> Any:
        operation, striped = node.operation, node.output.strips
        if isinstance(operation, Restripe):
            layout = striped or node.inputs[0].strips
            assert layout is not None
            return problem.Restriping(inputs[0] if striped else out, layout, striped is not None)
        if not isinstance(operation, Convolution):
            assert not isinstance(operation, InTurn | Hold | View | Quantize | Dequantize)
            return Apply(operation, (*inputs,), out)
        weight, nonzeros = operation.weights.weight, None
        if striped is not None:
            nonzeros = self.nonzero_words(operation)
        elif self.is_pruned(operation) and operation.steps is None:
            nonzeros = operation.weights.nonzeros
        is_whole = self.mode is Mode.MASKED and node.inputs[0] in self.given
        conv = problem.Conv(
            inputs[0],
            dense_spec(weight.shape, False, torch.int8 if operation.steps else weight.dtype),
            out,
            operation.geometry,
            nonzeros and problem.rounded_count(nonzeros),
            self.fills(node) and not is_fresh,
            operation.activation,
            len(inputs) > 1,
            Mode.WHOLE if is_whole else self.mode,
            self.exact,
        )
        if striped is not None and (read := node.inputs[0].strips) is not None:
            return problem.StripConv(conv, operation.steps, read, striped)
        return problem.QuantizedConv(conv, operation.steps) if operation.steps else conv


class Instruction:
    """Call it with its region, its buffer and the node's inputs, for the node's result.

    In place of a buffer, a convolution without a residual takes the spec of a fresh result.
    """

    def __init__(self, node: Node, context: Context, fills: bool) -> None:
        self.node, self._context, self.fills = node, context, fills
        self.pieces = context.pieces
        self._choices: Cache[Hashable, Choice[Any, Any]] = Cache(16)
        # Of the latest call, unless it left nothing to choose.
        self.plan: Plan[Any, Any, Any] | None = None
        self.computed: Region | None = None  # unless that was all

    @property
    def usual_plan(self) -> Plan[Any, Any, Any] | None:
        """That of the latest call; before any, the one for whole channels-last maps."""
        has_none = self._function is not None or isinstance(self.node.operation, Hold)
        return None if has_none else self.plan or self._context.choice(self.node).whole

    @property
    def estimated_seconds(self) -> float:
        """For whole channels-last maps. Those of PyTorch's operators and of holds do not count."""
        is_known = self._function is None and not isinstance(self.node.operation, Hold | Operator)
        return self.pieces * self._context.choice(self.node).seconds if is_known else 0.0

    @property
    def route(self) -> str:
        if isinstance(self.node.operation, Hold | View):
            return "hold" if isinstance(self.node.operation, Hold) else "view"
        plan, is_ours = self.usual_plan, self.fills or self._context.selector.has_kernels
        return plan.route if plan is not None and is_ours else "torch"

    @lazy
    def _function(self) -> Callable[..., Any] | None:
        node = self.node
        if isinstance(node.operation, View):
            return functools.partial(viewed, node)
        if isinstance(node.operation, Operator) and not self.fills:
            return function_of(node.operation, node.output.shape)
        return None

    def _choice(self, out: Any, inputs: Sequence[Tensor]) -> Choice[Any, Any]:
        is_buffer = isinstance(out, Tensor)
        strides = out.stride() if is_buffer else out, *map(Tensor.stride, inputs)
        key = self._context.selector.machine(), strides
        if (found := self._choices.get(key)) is None:
            specs, result = [*map(spec_of, inputs)], spec_of(out) if is_buffer else out
            found = self._context.choice(self.node, specs, result, not is_buffer)
            self._choices.put(key, found)
        return found

    def choice_for(self, out: Tensor, inputs: Sequence[Tensor]) -> Choice[Any, Any]:
        return self._choice(out, [*inputs[:-1], out] if self.node.has_residual else inputs)

    def operands(self, inputs: Sequence[Any]) -> Any:
        node = self.node
        if len(node.parts) == 1:
            return self._operands_of(node, inputs)
        return [*map(self._operands_of, node.parts, node.by_part(inputs, lambda _: None))]

    def _operands_of(self, node: Node, inputs: Sequence[Any]) -> Any:
        if not isinstance(conv := node.operation, Convolution):
            return inputs
        weights, residual = conv.weights, inputs[1] if len(inputs) > 1 else None
        packed = weights.packed(conv.geometry)
        if conv.steps and isinstance(weight := weights.weight, IntegerWeight):
            rest = weights.bias, None, residual, packed, weight.scales
            return ConvInputs(inputs[0], weight.integers, *rest)
        is_pruned = self._context.is_pruned(conv)
        values = weights.pruned.values if is_pruned else weights.dense
        pattern = weights.pruned.pattern if is_pruned else None
        return ConvInputs(inputs[0], values, weights.bias, pattern, residual, packed)

    def _is_residual_apart(self, out: Tensor | None, inputs: Sequence[Tensor]) -> bool:
        if out is None or not self.node.has_residual:
            return False
        axes = zip(out.shape, out.stride(), inputs[-1].stride(), strict=True)
        return any(size > 1 and own != other for size, own, other in axes)

    def __call__(self, region: Region | None, out: Any, *inputs: Any) -> Any:
        if self._function is not None:
            return self._function(*inputs)
        if self._is_residual_apart(out, inputs):
            copy = inputs[-1].new_empty_strided(out.shape, out.stride())
            if region is None:
                copy.copy_(inputs[-1])
            else:
                region.copy(inputs[-1], copy)
            inputs = *inputs[:-1], copy
        operands, region = self.operands(inputs), region if self.fills else None
        choice, out = self._choice(out, inputs), None if type(out) is TensorSpec else out
        self.plan, region = choice.choose(operands, out, region)
        self.computed = region if self.plan.skips else None
        return self.plan.run(operands, out, region)

    def launches(
        self,
        out: Tensor,
        *inputs: Tensor,
        plan: Plan[Any, Any, Any] | None = None,
        region: Region | None = None,
    ) -> Sequence[Link] | None:
        """A call on these very tensors, if it is nothing but launches; by default a whole one."""
        before: Sequence[Link] | None = []
        plan = plan or self.choice_for(out, inputs).whole
        if self._is_residual_apart(out, inputs):
            copy = inputs[-1].new_empty_strided(out.shape, out.stride())
            copying = self._context.selector.choice(
                Apply(COPY, (spec_of(inputs[-1]),), spec_of(copy))
            )
            within = None if plan.spills else region  # or it would add what was never copied
            copier = copying.whole if within is None else copying.plan_of(copying.best_at(0))
            before = copier.launches(inputs[-1:], copy, within)
            inputs = *inputs[:-1], copy
        own = plan.launches(self.operands(inputs), out, region)
        return None if before is None or own is None else [*before, *own]
