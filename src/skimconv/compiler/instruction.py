"""A node as a problem for the selector, and the plans that have been chosen for it."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from skimconv.compiler import graph
from skimconv.compiler.graph import Node
from skimconv.compiler.store import Store
from skimconv.core import problem
from skimconv.core.cache import Cache, lazy
from skimconv.core.layout import TensorSpec, spec_of
from skimconv.core.plan import Choice, Plan
from skimconv.core.problem import CallInputs, ConvInputs, Mode, PointwiseInputs, Problem
from skimconv.core.region import Region
from skimconv.jit.chain import Link
from skimconv.operands.pruned import PrunedWeight
from skimconv.select import Selector

_MOST_PRUNED_DENSITY = 0.6  # above it no shape gains, so the pattern is not even built


class Context(NamedTuple):
    """For whom a graph is fused and planned."""

    selector: Selector
    mode: Mode
    exact: bool
    store: Store
    given: Collection[graph.Value] = ()  # the graph's inputs, which are never stale

    def is_pruned(self, node: graph.Conv) -> bool:
        is_sparse = 0 < node.nonzeros <= _MOST_PRUNED_DENSITY * node.weight.numel()
        is_depthwise = node.geometry.groups == node.inputs[0].shape[1] > 1
        return is_sparse and self.selector.has_kernels and not is_depthwise

    def fills(self, node: Node) -> bool:
        """Whether its result is written into a buffer, where a region leaves the rest as it is."""
        if isinstance(node, graph.PerPixel):
            return self.mode is not Mode.WHOLE and self.selector.region.counts_on_host
        has_buffers = self.selector.has_kernels or self.mode is not Mode.WHOLE
        return has_buffers and isinstance(node, graph.Fusable)

    def choice(
        self,
        node: Node,
        x: TensorSpec | None = None,
        out: TensorSpec | None = None,
        is_fresh: bool = False,
    ) -> Choice[Any, Any]:
        """For a first input and a result with these specs; by default both are channels-last."""
        return self.selector.choice(self._problem(node, x, out, is_fresh))

    def _problem(
        self, node: Node, x: TensorSpec | None, out: TensorSpec | None, is_fresh: bool
    ) -> Problem[Any, Any]:
        if not isinstance(node, (graph.Fusable, graph.Pool)):
            return problem.Call(is_per_pixel=self.fills(node))
        x = x or node.inputs[0].spec(channels_last=True)
        out = out or node.output.spec(x.is_channels_last)
        if isinstance(node, graph.Pool):
            return problem.Pool(
                x.shape[:2], x.dtype, node.pooling, x.is_channels_last, node.average
            )
        if not isinstance(node, graph.Conv):
            return problem.Pointwise(x, out, node.activation)
        is_pruned = self.is_pruned(node)
        is_whole = self.mode is Mode.MASKED and node.inputs[0] in self.given
        return problem.Conv(
            x,
            spec_of(node.weight),
            out,
            node.geometry,
            problem.rounded_count(node.nonzeros) if is_pruned else None,
            self.fills(node) and not is_fresh,
            node.activation,
            node.has_residual,
            Mode.WHOLE if is_whole else self.mode,
            self.exact,
        )


class Instruction:
    """Call it with its region, its buffer and the node's inputs, for the node's result.

    In place of a buffer, a convolution without a residual takes the spec of a fresh result.
    """

    def __init__(self, node: Node, context: Context) -> None:
        self.node, self._context, self.fills = node, context, context.fills(node)
        self._has_specs = isinstance(node, (graph.Fusable, graph.Pool))
        self._choices: Cache[Hashable, Choice[Any, Any]] = Cache(16)
        # Of the latest call; before any, the plan for whole channels-last maps.
        self.plan: Plan[Any, Any, Any] = context.choice(node).whole
        self.region: Region | None = None

    @property
    def route(self) -> str:
        if isinstance(self.node, graph.Hold):
            return "hold"
        return self.plan.route if self.fills or self._context.selector.has_kernels else "torch"

    @lazy
    def _constants(self) -> ConvInputs:
        node = self.node
        assert isinstance(node, graph.Conv)
        packed: dict[Hashable, Tensor] = {"dense": node.weight}
        if not self._context.is_pruned(node):
            return ConvInputs(node.weight, node.weight, node.bias, packed=packed)
        weight = PrunedWeight.from_dense(node.weight)
        return ConvInputs(node.weight, weight.values, node.bias, weight.pattern, packed=packed)

    def _choice(self, out: Any, inputs: Sequence[Any]) -> Choice[Any, Any]:
        is_buffer = isinstance(out, Tensor)
        strides = self._has_specs and (inputs[0].stride(), out.stride() if is_buffer else out)
        key = self._context.selector.machine(), strides
        if (found := self._choices.get(key)) is None:
            x, result = spec_of(inputs[0]) if strides else None, spec_of(out) if is_buffer else out
            found = self._choices.put(
                key, self._context.choice(self.node, x, result, not is_buffer)
            )
        return found

    def _operands(self, inputs: Sequence[Any]) -> Any:
        node = self.node
        if isinstance(node, graph.Call):
            return CallInputs(inputs, node.function)
        x, residual = inputs[0], inputs[1] if len(inputs) > 1 else None
        if isinstance(node, graph.Conv):
            _, weight, bias, pattern, _, packed = self._constants
            return ConvInputs(x, weight, bias, pattern, residual, packed)
        if isinstance(node, graph.Affine):
            return PointwiseInputs(x, residual, node.scaling, node.slopes)
        return x, None

    def _is_residual_apart(self, out: Tensor | None, inputs: Sequence[Any]) -> bool:
        """A convolution's must have the strides of its buffer."""
        has_residual = len(inputs) > 1 and isinstance(self.node, graph.Conv)
        return has_residual and out is not None and inputs[1].stride() != out.stride()

    def __call__(self, region: Region | None, out: Any, *inputs: Any) -> Any:
        if out is None and isinstance(self.node, graph.Call):  # which leaves nothing to choose
            return self.node.function(*inputs)
        if self._is_residual_apart(out, inputs):
            copy = out.new_empty_strided(out.shape, out.stride())
            if region is None:
                copy.copy_(inputs[1])
            else:
                region.copy(inputs[1], copy)
            inputs = inputs[0], copy
        operands, region = self._operands(inputs), region if self.fills else None
        choice, out = self._choice(out, inputs), None if type(out) is TensorSpec else out
        self.plan, self.region = choice.choose(operands, out, region)
        result = self.plan.run(operands, out, self.region)
        return result[0] if isinstance(self.node, graph.Pool) else result

    def launches(self, out: Tensor, *inputs: Tensor) -> Sequence[Link] | None:
        """A call without a region on these very tensors, if it is nothing but launches."""
        if self._is_residual_apart(out, inputs):
            return None
        return self._choice(out, inputs).whole.launches(self._operands(inputs), out)
