"""Finds the shapes in an untrusted trace by running it, so PyTorch checks every operand.

A file states no shape that a kernel relies on. Meta tensors would cost seconds of imports and check
less, so each result is bounded before it is made, and convolutions run on an empty batch.
"""

import contextlib
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.compiler.capture.aliasing import Place, mapped
from skimconv.compiler.capture.operation import is_random
from skimconv.compiler.capture.operators import Inspector, by_name, name_of, tensors_in, written_by
from skimconv.compiler.capture.tracing import Trace
from skimconv.compiler.saving.operators import CONVOLUTIONS, ELEMENTWISE, NORMS
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.conv.operators import checked
from skimconv.ops.pool.rules import checked_pooling, output_shape

MOST_ELEMENTS = 1 << 32  # of the results that are alive at once; and of all pruned weights


def sized(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """With an example of each result for these inputs. It raises whatever PyTorch does."""
    run, nodes = _Run(inputs), {node.name: node for node in trace.graph.nodes}
    constants = {name: _stand_in(each) for name, each in trace.constants.items()}
    draws, gpus = any(map(is_random, nodes.values())), {x.device for x in inputs if x.is_cuda}
    with torch.random.fork_rng([*gpus]) if draws else contextlib.nullcontext():
        trace._replace(constants=constants).run(inputs, run.call)
    given = (name for name, node in nodes.items() if node.op == "placeholder")
    names = [name for name in given if name not in constants]
    examples = run.examples | dict(zip(names, map(_example, inputs), strict=True))
    return trace._replace(examples={nodes[name]: each for name, each in examples.items()})


def _stand_in(constant: Tensor | PrunedWeight) -> Tensor:
    if isinstance(constant, Tensor):
        return constant
    return constant.values.new_zeros(()).expand(constant.shape)


def _example(x: Tensor) -> Tensor:
    return Place.of(x).example()


class _Run:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.examples: dict[str, Any] = {}
        self._alive = 0
        self._varying = weakref.WeakSet(x.untyped_storage() for x in inputs)

    def call(self, name: str, target: Any, /, *positional: Any, **named: Any) -> Any:
        if target is operator.getitem:
            result = operator.getitem(*positional)
        else:
            _check_operands(target, positional, named)
            result = self._result(target, positional, named)
            for x in tensors_in(result):
                self.check_room(size := max(x.numel(), *x.shape, 1))
                self._varying.add(x.untyped_storage())
                self._alive += size
                weakref.finalize(x, self._free, size)
        self.examples[name] = mapped(result, _example)
        return result

    def check_room(self, elements: int) -> None:
        if self._alive + elements > MOST_ELEMENTS:
            raise ValueError(f"its results would have over {MOST_ELEMENTS:,} elements at once")

    def _free(self, elements: int) -> None:
        self._alive -= elements

    def _result(self, target: Any, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        if (shape := _windowed_shape(target, positional, named)) is not None:
            self.check_room(math.prod(shape))
            return positional[0].new_zeros(shape)
        varying = [x for x in tensors_in(positional, named) if x.untyped_storage() in self._varying]
        return _Bounding(varying, self.check_room).run(target, positional, named)


def _check_operands(target: Any, positional: Sequence[Any], named: dict[str, Any]) -> None:
    """What PyTorch leaves unchecked, or would take otherwise than our kernels."""
    name, given = name_of(target), by_name(target, positional, named)
    x, *others = tensors_in(positional, named) or [torch.empty(0)]
    if written_by(target, positional, named):
        raise ValueError(f"{name} would change its statistics")
    if name in NORMS:
        is_fit = x.ndim > 1 and all(each.shape == x.shape[1:2] for each in others)
        if not is_fit or given.get("num_groups", 1) < 1:
            raise ValueError(f"the operands of {name} do not fit the channels of {[*x.shape]}")
    if name in CONVOLUTIONS and any((y.dtype, y.device) != (x.dtype, x.device) for y in others):
        raise ValueError(f"{name} is given {x.dtype} on {x.device}, unlike its weights")
    if name == "scaled_dot_product_attention":
        key, value = given["key"], given["value"]
        if key.shape[:-1] != value.shape[:-1] or not all(y.numel() for y in (x, key, value)):
            raise ValueError(f"{name} has keys {[*key.shape]} and values {[*value.shape]}")


def _windowed_shape(
    target: Any, positional: Sequence[Any], named: dict[str, Any]
) -> Sequence[int] | None:
    """Of a convolution or one of our pools, whose operands are checked; None for all else."""
    name = name_of(target)
    if target.namespace == "skimconv":
        x, *rest = positional
        if "conv" in name:
            return checked(x, rest[0], rest[1], rest[2], rest[3:]).output
        return output_shape(x.shape, checked_pooling(x, x.shape, rest[:-1]))
    if name not in CONVOLUTIONS:
        return None
    x, weight, *rest = positional
    batch = x.shape[: x.ndim == weight.ndim]
    empty = x.new_empty((0, *x.shape[len(batch) :]))
    return *batch, *target(empty, weight, *rest, **named).shape[1:]


class _Bounding(Inspector):
    """It sees the operators that others are made of, so `mm` stands for `einsum` too."""

    def __init__(self, varying: Sequence[Tensor], check_room: Callable[[int], None]) -> None:
        super().__init__(varying)
        self._check_room = check_room

    def run(self, target: Any, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        self._check_room(_bound(target, by_name(target, positional, named)))
        return super().run(target, positional, named)


def _bound(target: Any, given: dict[str, Any]) -> int:
    """Of the elements of a result that may be larger than all the operands together."""
    name, tensors = name_of(target), tensors_in(given)
    shape, sizes = [*tensors[0].shape] if tensors else [], given.get("output_size")
    if name in ELEMENTWISE or torch.Tag.pointwise in target.tags:
        shape = [*np.broadcast_shapes(*(x.shape for x in tensors))]
    elif name in ("mm", "bmm", "addmm", "baddbmm"):
        shape = [*tensors[-2].shape[:-1], *tensors[-1].shape[-1:]]
    elif name in ("index", "index_put"):
        indexed = [x for x in given["indices"] if x is not None and x.dtype != torch.bool]
        pairs = zip(shape, [*given["indices"], *[None] * len(shape)], strict=False)
        shape = [size for size, index in pairs if index is None]
        shape += np.broadcast_shapes(*(x.shape for x in indexed))
    elif name in ("index_select", "embedding"):
        along = shape[given.get("dim", 0)] if shape else 1
        shape = [math.prod(shape) // max(along, 1), tensors[1].numel()]
    elif name.startswith("grid_sampler"):
        shape = [*shape[1:2], *tensors[1].shape[:-1]]
    elif name == "im2col":
        axes = zip(shape[-2:], given["padding"], given["stride"], strict=True)
        places = [(size + 2 * padding) // max(stride, 1) + 1 for size, padding, stride in axes]
        shape = [*shape[:-2], *given["kernel_size"], *places]
    elif "pad" in name:
        amounts = given.get("pad", given.get("padding", []))
        added = [*map(sum, zip(amounts[::2], amounts[1::2], strict=False)), *[0] * len(shape)]
        shape = [size + more for size, more in zip(shape[::-1], added, strict=False)]
    elif isinstance(sizes, list):
        shape = [*shape[: -1 if name == "col2im" else -len(sizes)], *sizes]
    elif name == "repeat":
        shape += given["repeats"]
    elif name in ("cat", "stack"):
        shape = [sum(x.numel() for x in tensors)]
    elif isinstance(given.get("size"), list):
        shape = given["size"]
    return math.prod(max(size, 1) for size in shape)
