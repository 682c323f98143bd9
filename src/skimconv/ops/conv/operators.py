"""The convolution operators of `torch.ops.skimconv`, with their shapes and derivatives.

After its tensors, each takes `rest`: the settings and the backend. A pruned weight crosses as its
values, and `rest` then starts with their row-major `positions` and its `shape`. Kernels see only
the validated `Pattern` that `pattern_of` finds for those.

Convolution is linear in each of `x`, the weight and the output's gradient, so `conv` and
`conv_backward` differentiate each other to any order.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.checks import as_marks, check_alike, check_shape, check_storage, check_writable
from skimconv.core.layout import dense_spec, in_layout, is_channels_last, span, spec_of
from skimconv.core.plan import Choice
from skimconv.core.problem import (
    Conv,
    ConvGradients,
    ConvInputs,
    GradientInputs,
    Gradients,
    rounded_count,
)
from skimconv.core.region import Region
from skimconv.operands.pattern import Pattern, owner_of, pattern_of
from skimconv.ops.arguments import check_result_size
from skimconv.ops.conv.rules import SETTINGS_SCHEMA, Shapes, checked_shapes
from skimconv.ops.library import Operator, fake_like
from skimconv.select import selector_for

_OPTIONS = f"{SETTINGS_SCHEMA}, str backend"
_OPTION_COUNT = _OPTIONS.count(",") + 1


def checked(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, rest: Sequence[Any]
) -> Shapes:
    check_alike(x, weight=weight, bias=bias, mask=mask)
    is_pruned, settings = len(rest) > _OPTION_COUNT, rest[-_OPTION_COUNT:-1]
    given = (None if each is None else each.shape for each in (bias, mask))
    shapes = checked_shapes(x.shape, rest[1] if is_pruned else weight.shape, *given, settings)  # type: ignore[call-arg, arg-type]
    check_result_size(shapes.output, x)
    if is_pruned and (weight.shape != rest[0].shape or weight.ndim != 1):
        raise ValueError(
            f"values has shape {list(weight.shape)} and positions {list(rest[0].shape)}, "
            "but both must have one axis, with one value for each position"
        )
    if is_pruned and rest[0].device != x.device:
        raise ValueError(f"positions is on {rest[0].device}, but must be with x on {x.device}")
    return shapes


def _check_result(shapes: Shapes, x: Tensor, result: Tensor, wanted: Sequence[bool] | None) -> None:
    """Of `out`, or with `wanted` of its gradient."""
    name = "out" if wanted is None else "grad"
    check_alike(x, **{name: result})
    check_shape(name, result, shapes.output)
    if wanted is not None and len(wanted) != 3:
        raise ValueError(
            f"wanted is {list(wanted)}, but needs one flag each for x, weight and bias"
        )


class Prepared(NamedTuple):
    """For tensors of known specs: x, the weight, the bias, the mask, and `out` or its gradient."""

    choice: Choice[Any, Any]
    spans: list[tuple[int, str, int]]  # the number, name and elements of each that is given
    region: type[Region]
    mask_shape: tuple[int, ...]

    def checked_region(self, *tensors: Any) -> Region | None:
        for number, name, elements in self.spans:
            each = tensors[number]
            needed = (each.storage_offset() + elements) * each.itemsize
            if needed > each.untyped_storage().nbytes() or not each.data_ptr():
                check_storage(name, each)
        mask, shape = tensors[3], self.mask_shape
        return None if mask is None else self.region(as_marks(mask, len(shape) - 2), shape)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        pattern: Pattern | None,
    ) -> Tensor:
        region = self.checked_region(x, weight, bias, mask)
        inputs = ConvInputs(x, weight, None if bias is None else bias.contiguous(), pattern)
        plan, region = self.choice.choose(inputs, None, region)
        y: Tensor = plan.run(inputs, None, region)
        return y


# By all that the rules and the selector look at, so that a warm call repeats neither.
_known: Cache[Hashable, Prepared] = Cache(1024)


def specs_of(tensors: Sequence[Tensor | None]) -> list[Hashable]:
    return [
        None if t is None else (t.shape, t.stride(), t.dtype, t.is_cpu or t.device) for t in tensors
    ]


def prepared(
    tensors: tuple[Any, ...], rest: tuple[Any, ...], wanted: tuple[bool, ...] | None = None
) -> Prepared:
    x, weight, bias, mask, result = tensors
    selector, is_pruned = selector_for(x, rest[-1]), len(rest) > _OPTION_COUNT
    specs = specs_of((*tensors, rest[0]) if is_pruned else tensors)
    key = selector, selector.machine(), wanted, rest[is_pruned:], *specs
    try:
        if (found := _known.get(key)) is not None:
            return found
    except TypeError:  # the dispatcher gives lists
        return prepared(tensors, tuple(tuple(e) if type(e) is list else e for e in rest), wanted)
    shapes = checked(x, weight, bias, mask, rest)
    out = dense_spec(shapes.output, is_channels_last(x), x.dtype)
    if result is not None:
        _check_result(shapes, x, result, wanted)
        out = spec_of(result)
    dense = dense_spec(rest[1], False, x.dtype) if is_pruned else spec_of(weight)
    nonzeros = rounded_count(len(weight)) if is_pruned else None
    conv = Conv(spec_of(x), dense, out, shapes.geometry, nonzeros, is_into=result is not None)
    problem: Any = conv if wanted is None else ConvGradients(conv, wanted)
    names = "x", "values" if is_pruned else "weight", "bias", "mask", "grad" if wanted else "out"
    spans = [
        (n, names[n], span(t.shape, t.stride())) for n, t in enumerate(tensors) if t is not None
    ]
    found = Prepared(selector.choice(problem), spans, selector.region, out.mask_shape)
    return _known.put(key, found)


def _pattern(rest: tuple[Any, ...]) -> Pattern | None:
    return pattern_of(rest[0], tuple(rest[1])) if len(rest) > _OPTION_COUNT else None


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *rest: Any
) -> Tensor:
    return prepared((x, weight, bias, mask, None), rest).conv(x, weight, bias, mask, _pattern(rest))


def _fake_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *rest: Any
) -> Tensor:
    return fake_like(x, checked(x, weight, bias, mask, rest).output)


def _conv_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, *rest: Any
) -> None:
    found, pattern = prepared((x, weight, bias, mask, out), rest), _pattern(rest)
    region = found.checked_region(x, weight, bias, mask, out)
    read = {"weight": weight} if pattern is None else {"values": weight, "positions": rest[0]}
    check_writable("out", out, x=x, bias=bias, mask=mask, **read)
    inputs = ConvInputs(x, weight, None if bias is None else bias.contiguous(), pattern)
    found.choice.run(inputs, out, region)
    torch.autograd.graph.increment_version(out)


def _fake_conv_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, *rest: Any
) -> None:
    _check_result(checked(x, weight, bias, mask, rest), x, out, None)


def _conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *rest: Any
) -> Gradients:
    """Those of x, the weight and the bias; `None` for each that is not wanted."""
    found, pattern = prepared((x, weight, None, mask, grad), rest, tuple(wanted)), _pattern(rest)
    inputs = GradientInputs(grad, x, weight, pattern)
    region = found.checked_region(x, weight, None, mask, grad)
    of_x, of_weight, of_bias = found.choice.run(inputs, None, region)
    if of_x is not None:
        of_x = in_layout(of_x, is_channels_last(x))
    if of_weight is not None:
        of_weight = (
            of_weight.contiguous() if pattern else in_layout(of_weight, is_channels_last(weight))
        )
    return of_x, of_weight, of_bias


def _fake_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *rest: Any
) -> Gradients:
    shapes = checked(x, weight, None, mask, rest)
    _check_result(shapes, x, grad, wanted)
    of_weight = x.new_empty(weight.shape) if weight.ndim == 1 else fake_like(weight, weight.shape)
    return (
        fake_like(x, x.shape) if wanted[0] else None,
        of_weight if wanted[1] else None,
        x.new_empty(shapes.out_channels) if wanted[2] else None,
    )


def _save(ctx: Any, tensors: Sequence[Tensor | None], rest: Sequence[Any]) -> None:
    is_pruned = len(rest) > _OPTION_COUNT
    ctx.save_for_backward(*tensors, rest[0] if is_pruned else None)
    # Its packings must outlive a weight made for one call, and hooks that copy saved tensors.
    ctx.pattern, ctx.rest = owner_of(rest[0]) if is_pruned else None, rest[is_pruned:]


def _restored(ctx: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    *tensors, positions = ctx.saved_tensors
    if positions is None:
        return tensors, ctx.rest
    return tensors, [positions if ctx.pattern is None else ctx.pattern.positions, *ctx.rest]


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, (inputs[0], inputs[1], inputs[3]), inputs[4:])


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
    _save(ctx, inputs[:4], inputs[5:])


def _flops(x: Tensor, weight: Tensor, mask: Tensor | None, rest: Sequence[Any]) -> int:
    """As PyTorch counts them, but of the stored weights and of the mask's share, if it is known."""
    geometry = checked(x, weight, None, mask, rest).geometry
    sizes = geometry.input_shape if geometry.transposed else geometry.output_shape
    whole = 2 * x.shape[0] * math.prod(sizes) * weight.numel()
    if mask is None or mask.is_meta or private.is_faking() or not mask.numel():
        return whole
    return whole * int(mask.bool().count_nonzero()) // mask.numel()


def _backward_flops(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: Any, *rest: Any, **_: Any
) -> int:
    return sum(map(bool, wanted[:2])) * _flops(x, weight, mask, rest)


class Operators(NamedTuple):
    conv: Operator[..., Tensor]
    conv_into: Operator[..., None]


def _defined(name: str, weight: str, rest: str) -> Operators:
    operands = f"Tensor x, Tensor {weight}, Tensor? bias, Tensor? mask"
    forward = Operator(f"{name}({operands}, {rest}) -> Tensor", _conv, _fake_conv)
    into = Operator(
        f"{name}_into({operands}, Tensor(a!) out, {rest}) -> ()", _conv_into, _fake_conv_into
    )
    backward = Operator(
        f"{name}_backward(Tensor grad, Tensor x, Tensor {weight}, Tensor? mask, bool[] wanted, "
        f"{rest}) -> (Tensor, Tensor, Tensor)",
        _conv_backward,
        _fake_conv_backward,
    )

    def differentiate_forward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mask), rest = _restored(ctx)
        wanted = list(ctx.needs_input_grad[:3])
        found = backward(grad, x, weight, mask, wanted, *rest) if any(wanted) else (None,) * 3
        return *found, None, *[None] * len(rest)

    def differentiate_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad, x, weight, mask), rest = _restored(ctx)
        along_x, along_weight, along_bias = incoming
        needs_grad, needs_x, needs_weight = ctx.needs_input_grad[:3]
        of_grad = of_x = of_weight = None
        if needs_grad:
            start = torch.zeros_like(x) if along_x is None else along_x
            of_grad = forward(start, weight, along_bias, mask, *rest)
            if along_weight is not None:
                of_grad = of_grad + forward(x, along_weight, None, mask, *rest)
        if needs_x and along_weight is not None:
            of_x = backward(grad, x, along_weight, mask, [True, False, False], *rest)[0]
        if needs_weight and along_x is not None:
            of_weight = backward(grad, along_x, weight, mask, [False, True, False], *rest)[1]
        return of_grad, of_x, of_weight, None, None, *[None] * len(rest)

    forward.differentiate(_save_forward, differentiate_forward)
    backward.differentiate(_save_backward, differentiate_backward)
    forward.count_flops(lambda x, weight, bias, mask, *rest, **_: _flops(x, weight, mask, rest))
    into.count_flops(lambda x, weight, bias, mask, out, *rest, **_: _flops(x, weight, mask, rest))
    backward.count_flops(_backward_flops)
    return Operators(forward, into)


DENSE = _defined("conv", "weight", _OPTIONS)
PRUNED = _defined("pruned_conv", "values", f"Tensor positions, int[] shape, {_OPTIONS}")
