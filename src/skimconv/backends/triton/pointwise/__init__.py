"""Work on each pixel by itself. Maps are [N, C, *spatial] of one shape and dtype, not empty."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    index_type,
    is_planar,
    row_arguments,
)
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.pointwise import kernel as kernels
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.operations import Formula
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Apply
from skimconv.core.region import Region

_LAUNCH_SECONDS = 10e-6
_FIELDS = {"prelu": ["slopes"], "add": ["residual"], "affine": ["scale", "shift"]}


def _launch(
    kernel: Any, leader: Tensor, region: Region | None, maps: dict[str, Any], **rest: Any
) -> None:
    """The tiles lie as the memory of `leader` does."""
    channels, tile = leader.shape[1], tiles.patch(is_planar(leader))
    total = leader.numel() // channels
    needed = ceil_div(total, tile.positions) * ceil_div(channels, tile.channels)
    launch(
        kernel,
        min(needed, 4 * card_of(leader.device).programs),
        leader.device,
        sizes=tuple(leader.shape[2:]),
        channels=channels,
        INDEX=index_type(*(each for each in maps.values() if each is not None)),
        POSITIONS=tile.positions,
        CHANNELS=tile.channels,
        **{name: None if each is None else as_map(each, channels) for name, each in maps.items()},
        **row_arguments(region, total),
        **rest,
    )


class _Parts(NamedTuple):
    """activation(x * scale + shift + residual), or PReLU with `slopes`: the inputs' numbers."""

    x: int = 0
    residual: int | None = None
    scale: int | None = None
    shift: int | None = None
    slopes: int | None = None
    activation: Activation = IDENTITY


def _parts(formula: Formula) -> _Parts | None:
    """Roundings in between are left out."""
    parts = _Parts()
    for allowed in "prelu", "activation", "add", "affine":
        while isinstance(formula.step, torch.dtype):
            formula = formula.operands[0]
        if ("activation" if isinstance(formula.step, Activation) else formula.step) != allowed:
            continue
        step, operands = formula.step, formula.operands
        formula, *rest = operands[::-1] if step == "add" and operands[1].operands else operands
        numbers = [each.step for each in rest if isinstance(each.step, int)]
        if len(numbers) < len(rest) or (parts.slopes is not None and allowed == "activation"):
            return None
        if isinstance(step, Activation):
            parts = parts._replace(activation=step)
        else:
            parts = parts._replace(**dict(zip(_FIELDS[allowed], numbers, strict=True)))  # type: ignore[arg-type]
    return parts._replace(x=formula.step) if isinstance(formula.step, int) else None


def _affine(parts: _Parts, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> None:
    x, residual, scale, shift, slopes = (None if n is None else inputs[n] for n in parts[:-1])
    maps = {"x": x, "residual": residual, "out": out}
    epilogue = as_epilogue(shift, None, parts.activation)
    _launch(kernels.affine, out, region, maps, scale=scale, slopes=slopes, epilogue=epilogue)


class Affine(Plan[Apply, Sequence[Tensor], Tensor]):
    name, solves = "affine", Apply
    route, reason = "per-pixel", "no convolution before it can take it"

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        formula, inputs, out = problem.operation, problem.inputs, problem.out
        if len(out.shape) < 3 or not isinstance(formula, Formula) or not (parts := _parts(formula)):
            return None
        roundings = (each.step for each in formula.steps() if isinstance(each.step, torch.dtype))
        if any(torch.promote_types(each, out.dtype) != each for each in roundings):
            return None  # which the kernel would leave out, though the result could show it
        wide, per_channel = torch.promote_types(out.dtype, torch.float32), [1] * len(out.shape)
        per_channel[1] = out.shape[1]
        maps, vectors = ([inputs[n] for n in ns if n is not None] for ns in (parts[:2], parts[2:5]))
        if (
            any((x.shape, x.dtype) != (out.shape, out.dtype) for x in maps)
            or any(([*x.shape], x.dtype) != (per_channel, wide) or x.is_planar for x in vectors)
            or not (parts.activation.is_exact or wide == torch.float32)
        ):
            return None
        return Cost(seconds := _LAUNCH_SECONDS + machine.seconds(out.elements), 0, seconds)

    @lazy
    def _parts(self) -> _Parts:
        assert isinstance(self.problem.operation, Formula)
        return _parts(self.problem.operation) or _Parts()

    def run(self, inputs: Sequence[Tensor], out: Tensor | None, region: Region | None) -> Tensor:
        assert out is not None
        _affine(self._parts, inputs, out, region)
        return out


def copy(source: Tensor, region: Region, target: Tensor) -> None:
    _affine(_Parts(), [source], target, region)


def follow(x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Tensor:
    changed = x.new_zeros((len(x), 1, *x.shape[2:]), dtype=torch.bool)
    limit = x.new_full((1,), threshold, dtype=memory.wide_dtype(x))
    _launch(kernels.hold, x, within, {"x": x, "held": held}, changed=changed, limit=limit)
    return changed


def measure(
    x: Tensor, within: Region | None, held: Tensor, energies: Tensor, errors: Tensor
) -> None:
    _launch(kernels.measure, x, within, {"x": x, "held": held}, energies=energies, errors=errors)
