"""Chooses the step that computes a node on a backend."""

import functools
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.engines import engine
from skimconv.backends.torch.gather import repays
from skimconv.geometry import Geometry
from skimconv.models.graph import Call, Conv, Hold, Node, PerPixel, Pool
from skimconv.models.runtime import plain, steps
from skimconv.models.runtime.regions import NEVER_WAITING, Mode, Region
from skimconv.models.runtime.steps import Step, share_of
from skimconv.operands import allocate
from skimconv.operands.layout import is_channels_last
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops import conv_costs
from skimconv.ops.conv_costs import Route
from skimconv.ops.conv_rules import Problem

_MOST_PRUNED_DENSITY = 0.6  # above it no shape gains, so the pattern is not even built
_VECTOR_CHANNELS = 8


def step_of(node: Node, backend: str, mode: Mode) -> Step:
    if isinstance(node, Hold):
        return steps.Whole(node, lambda x: x, "hold", f"threshold {node.threshold:.3g}")
    if isinstance(node, Call):
        return _call(node, backend, mode)
    if backend == "torch" and mode is Mode.WHOLE:
        function: Any = plain.conv if isinstance(node, Conv) else plain.affine
        return steps.Whole(node, functools.partial(function, node), "torch", "backend or device")
    if not isinstance(node, Conv):
        return steps.Pixels(node, engine(backend))
    if backend == "torch":
        return _gathered_if_it_repays(node, mode)
    return _timed(node, mode) if backend == "timed" else _on_kernels(node, backend)


def _call(node: Call, backend: str, mode: Mode) -> Step:
    if isinstance(node, PerPixel) and mode is not Mode.WHOLE and backend not in NEVER_WAITING:
        return (steps.GatheredInChunks if backend == "torch" else steps.Gathered)(node)
    if isinstance(node, Pool) and backend != "torch":
        return steps.Whole(node, node.function, "pool", "always the whole map")
    reason = "global or unknown operation" if node.is_global else "no kernel of our own"
    return steps.Whole(node, node.function, "torch", reason)


def _problem(node: Conv) -> Problem:
    batch, channels = node.inputs[0].shape[:2]
    return Problem(node.geometry, batch, channels, node.output.shape[1], node.output.shape)


def _zero_padded(geometry: Geometry) -> Geometry:
    return geometry if geometry.padding_mode == "zeros" else geometry.padded()


def _density(node: Conv) -> float:
    return int(node.weight.count_nonzero()) / node.weight.numel()


def _dense(node: Conv, backend: str, density: float) -> Step:
    step = steps.Dense(node, engine(backend))
    if density < 0.99:
        step.reason = f"{1 - density:.0%} zeros do not repay the pruned kernel"
    return step


def _suits_depthwise(node: Conv, backend: str) -> bool:
    suits = engine(backend).depthwise.suits
    return node.is_depthwise and suits(_zero_padded(node.geometry), node.inputs[0].shape[1])


def _gathered_if_it_repays(node: Conv, mode: Mode) -> Step:
    kernels, (geometry, batch, inputs, outputs, _) = engine("torch"), _problem(node)
    gathered = steps.Dense(node, kernels)
    gathered.reason = "the region is small enough to gather in PyTorch"
    whole = steps.InTorch(node, kernels, "gathering would not repay", mode is Mode.MASKED)

    def choose(x: Tensor, region: Region) -> Step:
        gathers = region is not None and repays(geometry, inputs, outputs, batch, share_of(region))
        return gathered if gathers else whole

    return steps.Chosen(gathered, choose)


def _on_kernels(node: Conv, backend: str) -> Step:
    """Forced, or with "auto" by the CPU's estimates."""
    x, geometry, kernels = node.inputs[0], node.geometry, engine(backend)
    if _suits_depthwise(node, backend):
        return steps.Depthwise(node, kernels)
    if 0 < (density := _density(node)) <= _MOST_PRUNED_DENSITY:
        weight, solved = PrunedWeight.from_dense(node.weight), _zero_padded(geometry)
        like = torch.empty((*x.shape[:2], *solved.input_shape), dtype=x.dtype, device="meta")
        is_forced = backend != "auto"
        if is_forced or kernels.pruned.relative_cost(like, weight.pattern, solved, None) < 1:
            return steps.Pruned(node, kernels, weight, is_forced)
    dense = _dense(node, backend, density)
    is_narrow = geometry.groups > 1 and node.output.shape[1] < _VECTOR_CHANNELS * geometry.groups
    if backend != "auto" or not (is_narrow or node.weight.itemsize < 4):
        return dense
    # At these shapes and types PyTorch may win by more than fusion saves.
    whole = steps.InTorch(node, kernels, "faster for narrow groups or this dtype", False)
    problem = _problem(node)

    def choose(x: Tensor, region: Region) -> Step:
        route = conv_costs.choose(problem, x, share_of(region), "auto", False)
        return whole if route is Route.TORCH else dense

    return steps.Chosen(dense, choose)


def _timed(node: Conv, mode: Mode) -> Step:
    """By races on the GPU, which only the first call runs."""
    from skimconv.ops import races

    kernels, problem, density = engine("timed"), _problem(node), _density(node)
    dense, is_depthwise = _dense(node, "timed", density), _suits_depthwise(node, "timed")
    routes = {
        Route.GATHER: dense,
        Route.DEPTHWISE: steps.Depthwise(node, kernels) if is_depthwise else dense,
        Route.TORCH: steps.InTorch(node, kernels, "timed as faster", mode is Mode.MASKED),
    }

    def choose(x: Tensor, region: Region) -> Step:
        return routes[races.conv_route(problem, x, node.weight, region, backward=False)]

    if is_depthwise or not 0 < density <= _MOST_PRUNED_DENSITY:
        return steps.Chosen(dense, choose)
    weight = PrunedWeight.from_dense(node.weight)
    pruned = steps.Pruned(node, kernels, weight, is_forced=True)
    solved = problem._replace(geometry=_zero_padded(node.geometry))

    def choose_pruned(x: Tensor, region: Region) -> Step:
        like = x
        if node.geometry.padding_mode != "zeros":  # a race needs the form only, not the values
            shape = *x.shape[:2], *solved.geometry.input_shape
            like = allocate.empty(x, shape, is_channels_last(x))
        wins = races.is_pruned_faster(solved, like, weight.values, weight.pattern, backward=False)
        return pruned if wins else choose(x, region)

    return steps.Chosen(dense, choose_pruned)
