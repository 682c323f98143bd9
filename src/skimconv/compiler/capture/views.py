"""Rules for the operations that only select or move elements. Each gives None if it cannot."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.building import GraphBuilder, Space
from skimconv.compiler.capture.operation import Operation, Seen
from skimconv.compiler.graph import Rearrange, Reshape, Slice, Value
from skimconv.core.operations import Concatenation


def _same(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    result = operation.result
    return x if (x.value.dtype, x.value.device) == (result.dtype, result.device) else None


def reshaped(g: GraphBuilder, x: Seen, shape: Sequence[int]) -> Seen:
    if x.shape == (*shape,):
        return x
    if [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
        return Seen(g.add(Reshape(), [g.value(x)], replace(x.value, shape=(*shape,))))
    long = (axis for axis, size in zip(x.axes, x.shape, strict=True) if size != 1)
    return Seen(x.value, tuple(None if size == 1 else next(long) for size in shape))


def _reshape(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    return _same(g, operation, x) and reshaped(g, x, operation.result.shape)


def _permuted(x: Seen, order: Sequence[int]) -> Seen:
    return Seen(x.value, tuple(x.axes[dim] for dim in order))


def _permute(g: GraphBuilder, operation: Operation, x: Seen) -> Seen:
    numbered = torch.empty([*range(len(x.axes))], device="cpu")  # each axis has its number as size
    return _permuted(
        x, operation.target(numbered, *operation.positional[1:], **operation.named).shape
    )


def _expanded(g: GraphBuilder, x: Seen, shape: tuple[int, ...]) -> Seen:
    axes = (*[None] * (len(shape) - len(x.axes)), *x.axes)
    if Seen(x.value, axes).shape == shape:
        return Seen(x.value, axes)
    return Seen(g.add(Rearrange(axes), [x.value], replace(x.value, shape=shape)))


def _expand(g: GraphBuilder, operation: Operation, x: Seen) -> Seen:
    return _expanded(g, x, operation.result.shape)


def _copy(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    source = operation.positional[1]
    is_plain = isinstance(source, Seen) and _same(g, operation, source)
    return _expand(g, operation, source) if is_plain else None


def _sliced(g: GraphBuilder, x: Seen, dim: int, kept: range) -> Seen:
    if len(kept) == x.shape[dim]:
        return x
    space, shape = Space.of(x), [*x.shape]
    shape[dim] = len(kept)
    view = Slice(space.axis(dim), kept.start, kept.step if len(kept) > 1 else 1)
    return g.add_in(space, view, [x.value], replace(x.value, shape=(*shape,)))


def _kept(operation: Operation, x: Seen) -> tuple[int, range]:
    """The axis that it slices, and the places on it."""
    given = operation.arguments
    dim = given["dim"] % len(x.axes)
    places = range(x.shape[dim])
    if "index" in given:
        return dim, places[given["index"] :][:1]
    if "length" in given:
        return dim, places[given["start"] :][: given["length"]]
    return dim, places[given["start"] : given["end"] : given["step"]]


def _slice(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    if len(operation.computed) > 1 or isinstance(operation.arguments.get("start"), Tensor):
        return None
    return reshaped(g, _sliced(g, x, *_kept(operation, x)), operation.result.shape)


def _split(g: GraphBuilder, operation: Operation, x: Seen) -> list[Seen] | None:
    dim, parts = operation.arguments["dim"] % len(x.axes), operation.example
    sizes = [1 if operation.name == "unbind" else part.shape[dim] for part in parts]
    if 0 in sizes:
        return None
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    found = (_sliced(g, x, dim, range(*each)) for each in edges)
    return [reshaped(g, seen, part.shape) for seen, part in zip(found, parts, strict=True)]


def _joined(g: GraphBuilder, parts: Sequence[Any], dim: int, result: Value) -> Seen | None:
    parts = [each for each in parts if 0 not in each.shape]
    if any(
        (each.value if isinstance(each, Seen) else each).dtype != result.dtype for each in parts
    ):
        return None
    if (first := next((each for each in parts if isinstance(each, Seen)), None)) is None:
        return None
    if len(parts) == 1:
        return first
    space, inputs = Space.of(first, dim), list[Value]()
    for part in parts:
        inputs.append(g.value(part, space))
        inputs = _with_split_undone(g, inputs, space.axis(dim))
    return g.add_in(space, Concatenation(space.axis(dim)), inputs, result)


def _with_split_undone(g: GraphBuilder, parts: list[Value], axis: int) -> list[Value]:
    """Where the last parts are all the slices of one value, that value."""
    last = g.producers.get(parts[-1])
    if last is None or not isinstance(last.operation, Slice):
        return parts
    stop = last.inputs[0].shape[axis]
    for number in reversed(range(len(parts))):
        node, stop = g.producers.get(parts[number]), stop - parts[number].shape[axis]
        if node is None or (node.operation, node.inputs) != (Slice(axis, stop), last.inputs):
            break
        if stop == 0:
            return parts[:number] + last.inputs
    return parts


def _cat(g: GraphBuilder, operation: Operation, _: Seen) -> Seen | None:
    result, parts = operation.result, operation.positional[0]
    dim = operation.arguments["dim"] % len(result.shape)
    if operation.name == "stack":
        shape = *result.shape[:dim], 1, *result.shape[dim + 1 :]
        parts = [_with_shape(g, each, shape) for each in parts]
    return _joined(g, parts, dim, result)


def _with_shape(g: GraphBuilder, x: Seen | Tensor, shape: Sequence[int]) -> Seen | Tensor:
    return reshaped(g, x, shape) if isinstance(x, Seen) else g.derived(Tensor.reshape, x, shape)


def _scatter(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    """A write to a part, as a concatenation."""
    (dim, written), shape = _kept(operation, x), [*x.shape]
    if x is not operation.positional[0] or written.step != 1 or not written:
        return None
    shape[dim] = len(written)
    before, after = (
        [_sliced(g, x, dim, kept)] if kept else []
        for kept in (range(written.start), range(written.stop, x.shape[dim]))
    )
    parts = [*before, _with_shape(g, operation.positional[1], shape), *after]
    return _joined(g, parts, dim, operation.result)


def _shuffle(g: GraphBuilder, operation: Operation, x: Seen) -> Seen:
    (n, *outer), count = x.shape, operation.positional[1]
    if operation.name == "channel_shuffle":
        apart = n, count, outer[0] // count, *outer[1:]
        order = [0, 2, 1, *range(3, len(apart))]
    else:
        *outer, height, width = x.shape
        apart, n = (*outer, height // count, count, width // count, count), len(outer)
        order = [*range(n), n + 1, n + 3, n, n + 2]
    return reshaped(g, _permuted(reshaped(g, x, apart), order), operation.result.shape)


Rule = Callable[[GraphBuilder, Operation, Seen], Any]


def named(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# These take the first computed argument, which must be the very first unless they say otherwise.
RULES = {
    **named(_same, "clone contiguous detach alias to _to_copy type_as lift_fresh_copy"),
    **named(_reshape, "view _unsafe_view reshape view_as reshape_as flatten unflatten ravel"),
    **named(_reshape, "squeeze unsqueeze"),
    **named(_permute, "permute transpose movedim moveaxis swapaxes swapdims t mT numpy_T"),
    **named(_expand, "expand expand_as broadcast_to"),
    **named(_slice, "slice narrow select"),
    **named(_split, "chunk split split_with_sizes unbind unsafe_chunk unsafe_split"),
    **named(_shuffle, "channel_shuffle pixel_unshuffle"),
}
OF_ANY_ARGUMENT = {
    **named(_cat, "cat concat concatenate stack"),
    **named(_scatter, "slice_scatter select_scatter"),
    "copy": _copy,
}
