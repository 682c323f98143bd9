"""Chooses the step that computes a node on a backend."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.engines import engine
from skimconv.compiler import plain, steps
from skimconv.compiler.graph import Call, Conv, Hold, Node, PerPixel, Pool
from skimconv.compiler.in_torch import in_torch
from skimconv.compiler.regions import NEVER_WAITING, Mode, Region
from skimconv.compiler.steps import Step
from skimconv.core import memory
from skimconv.core.layout import is_channels_last
from skimconv.core.problem import Rounding
from skimconv.geometry import Geometry
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops import conv_routes, races
from skimconv.ops.conv.rules import Problem
from skimconv.ops.conv_costs import Route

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
    return _timed(node, mode) if backend == "timed" else _on_kernels(node, backend, mode)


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


def _chooser(
    node: Conv, backend: str, routes: Mapping[Route, Step]
) -> Callable[[Tensor, Region], Step]:
    """As for a single convolution. Each step is a layer of its own, even with another's weight."""
    problem, layer = _problem(node), object()

    def choose(x: Tensor, region: Region) -> Step:
        return routes[conv_routes.choose(problem, x, node.weight, region, backend, False, layer)]

    return choose


def _gathered_if_it_repays(node: Conv, mode: Mode) -> Step:
    gathered = steps.Dense(node, kernels := engine("torch"))
    gathered.reason = "the region is small enough to gather in PyTorch"
    whole = in_torch(node, kernels, mode, "gathering would not repay")
    routes = {Route.GATHER: gathered, Route.TORCH: whole}
    return steps.Chosen(gathered, _chooser(node, "torch", routes))


def _on_kernels(node: Conv, backend: str, mode: Mode) -> Step:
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
    whole = in_torch(node, kernels, mode, "faster for narrow groups or this dtype")
    routes = {Route.GATHER: dense, Route.DEPTHWISE: dense, Route.TORCH: whole}
    return steps.Chosen(dense, _chooser(node, backend, routes))


def _timed(node: Conv, mode: Mode) -> Step:
    """By races on the GPU, which only the first call runs."""
    kernels, problem, density = engine("timed"), _problem(node), _density(node)
    dense, is_depthwise = _dense(node, "timed", density), _suits_depthwise(node, "timed")
    routes = {
        Route.GATHER: dense,
        Route.DEPTHWISE: steps.Depthwise(node, kernels) if is_depthwise else dense,
        Route.TORCH: in_torch(node, kernels, mode, "timed as faster"),
    }
    if node.rounding is Rounding.DIRECT and node.geometry.taps > 1:  # cuDNN may not sum directly
        routes[Route.TORCH] = routes[Route.DEPTHWISE]
    choose = _chooser(node, "timed", routes)

    def rivals(x: Tensor) -> list[Step]:
        return [routes[each] for each in conv_routes.timed_rivals(problem, x, node.weight)]

    if is_depthwise or not 0 < density <= _MOST_PRUNED_DENSITY:
        return steps.Rehearsed(dense, choose, rivals)
    weight = PrunedWeight.from_dense(node.weight)
    pruned = steps.Pruned(node, kernels, weight, is_forced=True)
    solved = problem._replace(geometry=_zero_padded(node.geometry))

    def pruned_wins(x: Tensor) -> bool:
        like = x
        if node.geometry.padding_mode != "zeros":  # a race needs the form only, not the values
            shape = *x.shape[:2], *solved.geometry.input_shape
            like = memory.empty(x, shape, is_channels_last(x))
        return races.is_pruned_faster(solved, like, weight.values, weight.pattern, backward=False)

    return steps.Rehearsed(
        dense,
        lambda x, region: pruned if pruned_wins(x) else choose(x, region),
        lambda x: [] if pruned_wins(x) else rivals(x),
    )
