"""Finds the shapes in an untrusted trace by running it, so PyTorch checks every operand.

A file states no shape that a kernel relies on. Meta tensors would cost seconds of imports and check
less, so each result is bounded before it is made, and convolutions run on an empty batch.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.aliasing import Place, mapped, varies
from skimconv.compiler.capture.operation import is_random
from skimconv.compiler.capture.operators import Inspector, by_name, name_of, tensors_in
from skimconv.compiler.capture.tracing import Trace
from skimconv.compiler.saving.bounds import elements_of, most_elements, most_parts
from skimconv.compiler.saving.operands import check_operands
from skimconv.compiler.saving.operators import CONVOLUTIONS
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.conv.operators import checked
from skimconv.ops.pool.rules import checked_pooling, output_shape
from skimconv.ops.quantization import DEQUANTIZE, QUANTIZE
from skimconv.select import selector_for

MOST_ELEMENTS = 1 << 32  # of the results that are alive at once; and of all compact weights
MOST_RESULTS = 40_000  # of all the operators of a graph
_CASTS = "to", "_to_copy", "quantize"


def sized(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """With an example of each result for these inputs. It raises whatever PyTorch does."""
    nodes = {node.name: node for node in trace.graph.nodes}
    weights = {name for name, x in nodes.items() if x.target is DEQUANTIZE and not varies(x)}
    run = _Run(inputs, weights)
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
    def __init__(self, inputs: Sequence[Tensor], weights: set[str]) -> None:
        self._weights = weights  # the nodes that would dequantize one
        self.examples: dict[str, Any] = {}
        self._alive = self._results = 0
        self._varying = weakref.WeakSet(x.untyped_storage() for x in inputs)

    def call(self, name: str, target: Any, /, *positional: Any, **named: Any) -> Any:
        if target is operator.getitem:
            result = operator.getitem(*positional)
        elif name in self._weights:  # which reading has checked
            result = positional[1].new_zeros(()).expand(positional[0].shape)
        else:
            check_operands(target, positional, named, self._varies)
            result = self._result(target, positional, named)
            for x in tensors_in(result):
                self.check_room(size := elements_of(x.shape))
                self._varying.add(x.untyped_storage())
                self._alive, self._results = self._alive + size, self._results + 1
                weakref.finalize(x, self._free, size)
        self.examples[name] = mapped(result, _example)
        return result

    def check_room(self, elements: int, results: int = 1) -> None:
        if self._alive + elements > MOST_ELEMENTS:
            raise ValueError(f"its results would have over {MOST_ELEMENTS:,} elements at once")
        if self._results + results > MOST_RESULTS:
            raise ValueError(f"its operators would give over {MOST_RESULTS:,} results")

    def _free(self, elements: int) -> None:
        self._alive -= elements

    def _varies(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._varying

    def _result(self, target: Any, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        if (shape := _windowed_shape(target, positional, named)) is not None:
            self.check_room(elements_of(shape))
            return positional[0].new_zeros(shape)
        varying = [*filter(self._varies, tensors_in(positional, named))]
        result = _Bounding(varying, self.check_room).run(target, positional, named)
        is_cast = name_of(target) in _CASTS and positional[0].is_floating_point()
        # Floats are made up here, so they would give indices that the real ones do not.
        return result.zero_() if is_cast and not result.is_floating_point() else result


def _windowed_shape(
    target: Any, positional: Sequence[Any], named: dict[str, Any]
) -> Sequence[int] | None:
    """Of a convolution or one of our pools, whose operands are checked; None for all else."""
    name = name_of(target)
    if target.namespace == "skimconv" and target not in (QUANTIZE, DEQUANTIZE):
        x, *rest = positional
        selector_for(x, rest[-1])  # which refuses a backend that cannot run
        if "conv" in name:
            geometry, *_, output = checked(x, rest[0], rest[1], rest[2], rest[3:])
            if not geometry.transposed and any(-a.after >= a.stride for a in geometry.axes):
                raise ValueError(f"{name} leaves out windows that fit its input")
            return output
        return output_shape(x.shape, checked_pooling(x, x.shape, rest[:-1]))
    if name not in CONVOLUTIONS:
        return None
    x, weight, *rest = positional
    batch = x.shape[: x.ndim == weight.ndim]
    empty = x.new_empty((0, *x.shape[len(batch) :]))
    return *batch, *target(empty, weight, *rest, **named).shape[1:]


class _Bounding(Inspector):
    """It sees the operators that others are made of, so `mm` stands for `einsum` too."""

    def __init__(self, varying: Sequence[Tensor], check_room: Callable[[int, int], None]) -> None:
        super().__init__(varying)
        self._check_room = check_room

    def run(self, target: Any, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        given = by_name(target, positional, named)
        self._check_room(most_elements(target, given), most_parts(target, given))
        return super().run(target, positional, named)
