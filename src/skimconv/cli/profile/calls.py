"""Makes up the inputs, mask or changed frames of a call, and profiles it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import skimconv as sc
from skimconv.cli.errors import CommandError, errors_of_user_code
from skimconv.compiler.structure import split
from skimconv.models.profiling.report import Profile

_MAP_AXES = 3  # A batch, channels and at least one spatial axis.


def random_inputs(
    model: nn.Module, shapes: Sequence[Sequence[int]], channels_last: bool
) -> list[Tensor]:
    """Uniform in [0, 1), with the dtype and device of the model's weights."""
    weights = itertools.chain(model.parameters(), model.buffers())
    like = next((each for each in weights if each.is_floating_point()), torch.empty(0))
    generator = torch.Generator().manual_seed(0)
    with errors_of_user_code(f"cannot make input of shape {describe(shapes)}"):
        inputs = [torch.rand(shape, generator=generator).to(like) for shape in shapes]
    if not channels_last:
        return inputs
    return [x.movedim(1, -1).contiguous().movedim(-1, 1) if _is_map(x) else x for x in inputs]


def describe(shapes: Sequence[Sequence[int]]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes)


def dense_result(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    shapes = describe([x.shape for x in inputs])
    with errors_of_user_code(f"the model fails on input of shape {shapes}"), torch.no_grad():
        return model(*(x.clone() for x in inputs))


def profile_masked(
    model: nn.Module, inputs: Sequence[Tensor], result: Any, share: float, repeats: int
) -> Profile:
    """Into an existing output like `result`, as a loop over frames would call it."""
    outputs, structure = split(result)
    _check_has_map("--mask", "an output", outputs)
    masks: list[Any] = [_central_box(y, share) if _is_map(y) else None for y in outputs]
    out = structure.filled([torch.zeros_like(y) for y in outputs])
    return sc.profile(model, *inputs, mask=structure.filled(masks), out=out, repeats=repeats)


def profile_stream(
    model: nn.Module, inputs: Sequence[Tensor], share: float, repeats: int
) -> Profile:
    _check_has_map("--stream", "an input", inputs)
    stream = sc.Stream(model)
    out = stream(*inputs)
    changed = [x.clone().add_(_central_box(x, share)) if _is_map(x) else x for x in inputs]
    return sc.profile(stream, *changed, out=out, repeats=repeats)


def _is_map(tensor: Tensor) -> bool:
    return tensor.ndim >= _MAP_AXES


def _check_has_map(option: str, what: str, tensors: Sequence[Tensor]) -> None:
    if not any(map(_is_map, tensors)):
        shapes = describe([each.shape for each in tensors]) or "no tensor"
        raise CommandError(f"{option} needs {what} [N, C, *spatial], but the model has {shapes}")


def _central_box(tensor: Tensor, share: float) -> Tensor:
    """A mask of about that share of the spatial positions, and empty only for a share of 0."""
    grid = tensor.shape[2:]
    box = []
    for length in grid:
        side = max(round(length * share ** (1 / len(grid))), int(share > 0))
        box.append(slice((length - side) // 2, (length + side) // 2))
    mask = tensor.new_zeros(grid, dtype=torch.bool)
    mask[tuple(box)] = True
    return mask
