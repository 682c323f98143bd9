"""Rules for reductions and normalisations. Each gives None if it cannot."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.building import GraphBuilder, Space
from skimconv.compiler.capture.operation import Operation, Seen
from skimconv.compiler.capture.views import named, reshaped
from skimconv.compiler.graph import Slice, Value
from skimconv.core.operations import Formula, GroupScaling, Normalisation, Reduction


def reduced(g: GraphBuilder, x: Seen, kind: Any, dims: list[int], shape: tuple[int, ...]) -> Seen:
    """`shape` is the result's, with or without the `dims`."""
    space = Space.of(x, *dims)
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    reduction = Reduction(kind, tuple(sorted(map(space.axis, dims))))
    y = g.add_in(space, reduction, [g.value(x, space)], replace(x.value, shape=kept))
    return reshaped(g, y, shape)


def _reduce(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    given, rank = operation.arguments, len(x.axes)
    is_norm = "norm" in operation.name
    if not rank or (is_norm and given.get("ord", given.get("p")) not in (2, None)):
        return None
    dims = [dim % rank for dim in given.get("dim") or range(rank)]
    return reduced(g, x, "norm" if is_norm else operation.name, dims, operation.result.shape)


def _softmax(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    if not x.axes:
        return None
    space, kind = Space.of(x, dim := operation.arguments["dim"]), operation.name.lstrip("_")
    norm = Normalisation(kind, space.axis(dim))  # type: ignore[arg-type]
    return g.add_in(space, norm, [g.value(x, space)], operation.result)


def _affine(g: GraphBuilder, operation: Operation, size: int) -> list[Value]:
    """The weight and the bias, even where it has none."""
    given, like = operation.arguments, operation.result
    return [
        Value.holding(g.derived(_vector, given.get(name), otherwise, size, like.dtype, like.device))
        for name, otherwise in (("weight", 1), ("bias", 0))
    ]


def _vector(
    given: Tensor | None, otherwise: float, size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    if given is None:
        return torch.full((size,), otherwise, dtype=wide, device=device)
    return given.to(wide).contiguous().view(-1)


def _layer_norm(g: GraphBuilder, operation: Operation, x: Seen) -> Seen:
    given, result = operation.arguments, operation.result
    sizes = given["normalized_shape"]
    x = reshaped(g, x, (*x.shape[: -len(sizes)], size := math.prod(sizes)))
    wide = torch.promote_types(operation.example.dtype, torch.float32)
    space, eps = Space.of(x, -1), torch.finfo(wide).eps if given["eps"] is None else given["eps"]
    norm = Normalisation(operation.name, space.axis(-1), eps)  # type: ignore[arg-type]
    inputs = [g.value(x, space), *_affine(g, operation, size)]
    return reshaped(g, g.add_in(space, norm, inputs, replace(result, shape=x.shape)), result.shape)


def _group_norm(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    """As its statistics and then a formula, which can take an activation too."""
    given, result = operation.arguments, operation.result
    is_tracking = given.get("running_mean") is not None  # it changes them, or is batch norm
    if not (result.is_map and result.is_on_cpu) or is_tracking:  # elsewhere PyTorch has one kernel
        return None
    (batch, channels, *spatial), source = x.shape, g.value(x)
    affine = _affine(g, operation, channels)
    half = Value((batch, channels, *[1] * len(spatial)), affine[0].dtype, result.device)
    both = replace(half, shape=(batch, 2 * channels, *half.shape[2:]))
    g.add(GroupScaling(given.get("num_groups", channels), given["eps"]), [source, *affine], both)
    scaling = [g.add(Slice(1, start), [both], replace(half)) for start in (0, channels)]
    return Seen(g.add(Formula.of("affine", 0, 1, 2), [source, *scaling], result))


# These take an only computed argument of floats.
RULES = {
    **named(_reduce, "sum mean amax amin norm linalg_vector_norm"),
    **named(_softmax, "softmax _softmax log_softmax _log_softmax"),
    **named(_layer_norm, "layer_norm rms_norm"),
    **named(_group_norm, "group_norm instance_norm"),
}
