"""The operators of `torch.ops.skimconv` on sparse input, for whatever traces or watches calls.

After its features and weights, each takes a window: the keys of the `source` and `target` sites,
the batch size, six numbers for each `Axis`, and whether it is transposed. Kernels see only the
checked `Sites` that `sites_of` finds for those keys, which also hold the neighbour maps.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.checks import check_alike
from skimconv.core.precision import tf32_by, tf32_rule
from skimconv.geometry import Axis, Geometry
from skimconv.operands.pattern import pattern_of
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.site_operators import as_result, keys_of, sites_of, unknown_keys
from skimconv.operands.sites import Sites
from skimconv.ops.conv.rules import Shapes, checked_shapes
from skimconv.ops.library import Operator
from skimconv.ops.sparse.direct import DIRECT, Runner, Window
from skimconv.ops.sparse.products import values_gradient, weight_gradient

_GEOMETRY = "SymInt batch_size, SymInt[] axes, bool transposed"
_WINDOW = f"Tensor source, Tensor target, {_GEOMETRY}"
# With `positions`, the weight is pruned and crosses as its values.
_PRODUCT = f"Tensor? positions, {_WINDOW}, SymInt[] weight_shape, int groups"
_AXIS_NUMBERS = len(Axis._fields)


def _flat(geometry: Geometry) -> tuple[list[int], bool]:
    return [number for axis in geometry.axes for number in axis], geometry.transposed


def _geometry(axes: Sequence[int], transposed: bool) -> Geometry:
    if len(axes) % _AXIS_NUMBERS:
        raise ValueError(f"axes has {len(axes)} numbers, but needs {_AXIS_NUMBERS} for each axis")
    starts = range(0, len(axes), _AXIS_NUMBERS)
    return Geometry(tuple(Axis(*axes[at : at + _AXIS_NUMBERS]) for at in starts), 1, transposed)


def _adjoint(source: Tensor, target: Tensor, batch: int, *geometry: Any) -> tuple[Any, ...]:
    return target, source, batch, *_flat(_geometry(*geometry).adjoint())


def _shapes(
    geometry: Geometry, channels: int, weight: Sequence[int], bias: Tensor | None, groups: int
) -> Shapes:
    fields = [tuple(axis[n] for axis in geometry.axes) for n in range(_AXIS_NUMBERS)]
    inputs, outputs, kernel, stride, dilation, before = fields
    if tuple(weight[2:]) != kernel:
        raise ValueError(f"weight has shape {list(weight)}, but the kernel is {list(kernel)}")
    settings = outputs, stride, before, dilation, groups, geometry.transposed, "zeros"
    given = None if bias is None else bias.shape
    return checked_shapes((1, channels, *inputs), weight, given, None, settings)


def _window(source: Tensor, target: Tensor | None, batch: int, *flat: Any) -> Window:
    geometry = _geometry(*flat)
    _shapes(geometry, 1, (1, 1, *(axis.kernel for axis in geometry.axes)), None, 1)
    if target is not None and target.device != source.device:
        raise ValueError(f"target is on {target.device}, but must be on {source.device}")
    ends = None if target is None else sites_of(target, (batch, *geometry.output_shape))
    return Window(sites_of(source, (batch, *geometry.input_shape)), ends, geometry)


def _check_features(x: Tensor, source: Tensor, **others: Tensor | None) -> None:
    check_alike(x, **others)
    if x.ndim != 2 or x.device != source.device:
        raise ValueError(
            f"x has shape {list(x.shape)} on {x.device}, but must be [n, C] on {source.device}"
        )


def _operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, *rest: Any
) -> tuple[Window, Shapes, Tensor | PrunedWeight]:
    _check_features(x, rest[0], weight=weight, bias=bias)
    window, (shape, groups) = _window(*rest[:-2]), rest[-2:]
    shapes = _shapes(window.geometry, x.shape[1], shape, bias, groups)
    if positions is not None:
        return window, shapes, PrunedWeight(pattern_of(positions, tuple(shape)), weight)
    if list(weight.shape) != list(shape):
        raise ValueError(f"weight has shape {list(weight.shape)}, but must have {list(shape)}")
    return window, shapes, weight


@private.eager
def _reached(source: Tensor, *geometry: Any) -> Tensor:
    return as_result(DIRECT.link(_window(source, None, *geometry)).target)


@private.eager
def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    window, shapes, operand = _operands(x, weight, bias, *rest)
    with torch.no_grad():
        return DIRECT.conv(window, shapes, x, operand, bias)[1].contiguous()


def _fake_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    _, _, target, _, _, transposed, shape, groups = rest
    return x.new_empty(target.shape[0], shape[1] * groups if transposed else shape[0])


@private.eager
def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """Of `weight` it takes only the shape."""
    window, shapes, operand = _operands(x, weight, None, *rest)
    with torch.no_grad():
        product, _ = DIRECT.product(window, shapes, operand)
        found = weight_gradient(product, grad, x)
    if isinstance(operand, PrunedWeight):
        found = values_gradient(found, shapes, operand)
    return found.reshape(weight.shape).contiguous()


@private.eager
def _sums(x: Tensor, *window: Any) -> Tensor:
    _check_features(x, window[0])
    with torch.no_grad():
        return DIRECT.sums(_window(*window), x)[1].contiguous()


@private.eager
def _maxima(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    _check_features(x, window[0])
    with torch.no_grad():
        _, y, winners = DIRECT.maxima(_window(*window), x)
    return y.contiguous(), winners.contiguous()


def _fake_pooled(x: Tensor, source: Tensor, target: Tensor, *_: Any) -> Tensor:
    return x.new_empty(target.shape[0], x.shape[1])


def _fake_maxima(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    y = _fake_pooled(x, *window)
    return y, torch.empty_like(y, dtype=torch.int32)


reached = Operator(
    f"sparse_reached(Tensor source, {_GEOMETRY}) -> Tensor",
    _reached,
    lambda source, *_: unknown_keys(source),
)
conv = Operator(
    f"sparse_conv(Tensor x, Tensor weight, Tensor? bias, {_PRODUCT}) -> Tensor", _conv, _fake_conv
)
conv_weight_gradient = Operator(
    f"sparse_conv_weight_gradient(Tensor grad, Tensor x, Tensor weight, {_PRODUCT}) -> Tensor",
    _weight_gradient,
    lambda grad, x, weight, *_: x.new_empty(weight.shape),
)
sum_pool = Operator(f"sparse_sum_pool(Tensor x, {_WINDOW}) -> Tensor", _sums, _fake_pooled)
max_pool = Operator(
    f"sparse_max_pool(Tensor x, {_WINDOW}) -> (Tensor, Tensor)", _maxima, _fake_maxima
)


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    """All of the arguments, whose tensors come first."""
    count = max(number for number, each in enumerate(inputs) if isinstance(each, Tensor)) + 1
    ctx.save_for_backward(*inputs[:count])
    ctx.rest, ctx.tf32_rule = inputs[count:], tf32_rule()


def _saved(ctx: Any) -> list[Any]:
    return [*ctx.saved_tensors, *ctx.rest]


def _backwards(grad: Tensor, weight: Tensor, positions: Tensor | None, *rest: Any) -> Tensor:
    return conv(grad, weight, None, positions, *_adjoint(*rest[:-2]), *rest[-2:])


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, _, *rest = _saved(ctx)
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    with tf32_by(ctx.tf32_rule):
        return (
            _backwards(grad, weight, *rest) if for_x else None,
            conv_weight_gradient(grad, x, weight.detach(), *rest) if for_weight else None,
            grad.sum(0) if for_bias else None,
            *[None] * len(rest),
        )


def _differentiate_weight_gradient(ctx: Any, along: Tensor) -> tuple[Tensor | None, ...]:
    grad, x, _, *rest = _saved(ctx)
    for_grad, for_x = ctx.needs_input_grad[:2]
    with tf32_by(ctx.tf32_rule):
        return (
            conv(x, along, None, *rest) if for_grad else None,
            _backwards(grad, along, *rest) if for_x else None,
            *[None] * (1 + len(rest)),
        )


def _differentiate_sums(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    window = _saved(ctx)
    return sum_pool(grad, *_adjoint(*window)), *[None] * len(window)


def _differentiate_maxima(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    source, winners = ctx.saved_tensors
    total = grad.new_zeros(source.shape[0] + 1, grad.shape[1])  # the first is for empty windows
    return total.scatter_add(0, winners.long() + 1, grad)[1:], *[None] * 5


conv.differentiate(_save, _differentiate_conv)
conv_weight_gradient.differentiate(_save, _differentiate_weight_gradient)
sum_pool.differentiate(
    lambda ctx, inputs, output: _save(ctx, inputs[1:], None), _differentiate_sums
)
max_pool.differentiate(
    lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], output[1]), _differentiate_maxima
)


def _flops(x: Tensor, weight: Tensor, *rest: Any) -> int:
    """Twice the multiply-adds of the pairs that exist; of a pruned weight, as if it were even."""
    if private.is_faking():
        return 0
    window = _window(*rest[1:-2])
    count = DIRECT.link(window).forward_twin().compute(lambda pairs: pairs.pair_count)
    return 2 * count * weight.numel() // math.prod(rest[-2][2:])


conv.count_flops(lambda x, weight, bias, *rest, **_: _flops(x, weight, *rest))
conv_weight_gradient.count_flops(lambda grad, *rest, **_: _flops(*rest))


class _Registered(Runner):
    def _crossing(self, window: Window) -> tuple[Sites, tuple[Any, ...]]:
        """The target, and the window as arguments."""
        source, target, geometry = window
        flat = source.batch_size, *_flat(geometry)
        if target is None and (torch.compiler.is_compiling() or private.is_faking()):
            # Not `output_shape`: PyTorch 2.8 cannot compile a named tuple's property.
            shape = tuple(axis.output for axis in geometry.axes)
            target = Sites(reached(source.keys, *flat), source.batch_size, shape)
        elif target is None:
            with private.without_dispatch_modes():
                target = self.link(window).target
        return target, (keys_of(source), keys_of(target), *flat)

    def conv(
        self,
        window: Window,
        shapes: Shapes,
        features: Tensor,
        weight: Tensor | PrunedWeight,
        bias: Tensor | None,
    ) -> tuple[Sites, Tensor]:
        target, flat = self._crossing(window)
        if isinstance(weight, PrunedWeight):
            values, positions, shape = weight.values, weight.pattern.positions, weight.pattern.shape
        else:
            values, positions, shape = weight, None, weight.shape
        rest = *flat, list(shape), shapes.geometry.groups
        return target, conv(features, values, bias, positions, *rest)

    def sums(self, window: Window, features: Tensor) -> tuple[Sites, Tensor]:
        target, flat = self._crossing(window)
        return target, sum_pool(features, *flat)

    def maxima(self, window: Window, features: Tensor) -> tuple[Sites, Tensor, Tensor]:
        target, flat = self._crossing(window)
        y, winners = max_pool(features, *flat)
        return target, y, winners


REGISTERED = _Registered()
