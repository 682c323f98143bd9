"""What no rule knows stays an operator of PyTorch's, through which regions may still pass."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from skimconv.compiler.capture.building import GraphBuilder, Space
from skimconv.compiler.capture.formulas import leading_space
from skimconv.compiler.capture.operation import Operation, Seen, is_random
from skimconv.compiler.graph import Value
from skimconv.core.operations import Operator, Slot
from skimconv.core.quantization import IntegerWeight
from skimconv.operands.pruned import PrunedWeight

_POINTWISE = {"to", "_to_copy", "where", "elu", "celu"}  # beside those that PyTorch tags so
_ALONG_DIM = {"glu", "var", "std", "logsumexp", "argmax", "argmin", "linalg_vector_norm"}
_ALONG_DIM |= {"sum", "amax", "amin"}
_DIVISIONS = {"div", "divide", "floor_divide", "remainder", "fmod"}


def as_operator(g: GraphBuilder, operation: Operation) -> Seen:
    if operation.target is operator.getitem:
        call = Operator("getitem", (Slot(0), operation.positional[1]), {})
        return Seen(g.add(call, [operation.positional[0].value], operation.result))
    space, inputs = _pixel_space(g, operation), list[Value]()

    def slot(x: Any) -> Any:
        x = g.derived(type(x).to_dense, x) if isinstance(x, PrunedWeight | IntegerWeight) else x
        if not isinstance(x, (Seen, Tensor)):
            return x
        inputs.append(g.value(x, space if len(x.shape) else None))
        return Slot(len(inputs) - 1)

    positional, named = operation.positional, operation.named
    if space is not None and operation.name in _ALONG_DIM:
        given = operation.arguments
        channels = 1 if isinstance(given["dim"], int) else [1]
        positional, named = (given.pop("self"),), given | {"dim": channels}
    positional, named = map_aggregate((positional, named), slot)
    name, is_drawn = str(operation.target), is_random(operation.traced)
    call = Operator(name, positional, dict(named), is_drawn, space is not None)
    if space is None:
        return Seen(g.add(call, inputs, operation.result))
    return g.add_in(space, call, inputs, operation.result)


def _pixel_space(g: GraphBuilder, operation: Operation) -> Space | None:
    """In which it treats each pixel of a map by itself."""
    result, computed, given = operation.result, operation.computed, operation.arguments
    if (
        not (computed and result.is_map)
        or is_random(operation.traced)
        or given.get("memory_format")
    ):
        return None
    # Pixels that nobody needs hold anything, and integers could then be divided by zero.
    if operation.name in _DIVISIONS and not operation.example.is_floating_point():
        return None
    if any(x.value.device != result.device for x in computed):
        return None
    if operation.name in _ALONG_DIM:
        x, dim = computed[0], given.get("dim")
        dims = [dim] if isinstance(dim, int) else dim or []
        is_kept = len(x.axes) == len(result.shape) and x.value.is_map
        return Space.of(x) if is_kept and [x.axes[each] for each in dims] == [1] else None
    if operation.name not in _POINTWISE and torch.Tag.pointwise not in operation.target.tags:
        return None
    space = leading_space(g, operation)
    is_like = operation.name.startswith(("to", "_to")) and len(computed) > 1
    return space if space.rank > 2 and not is_like else None
