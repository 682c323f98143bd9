"""The candidates of each backend, and who chooses among them. Nothing else knows their names.

A forced backend has only its own algorithms. "auto" adds PyTorch's, and chooses by estimates on the
CPU, which keeps results repeatable, and by timing on a GPU. Once a kernel could not be built, it
leaves that backend's devices to plain PyTorch.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from skimconv.backends import check_backend, current_backend, triton
from skimconv.backends.adapters import (
    AroundOutliers,
    Densified,
    Everywhere,
    LastResort,
    OneByOne,
    Padded,
)
from skimconv.backends.autotune import TimedChoice
from skimconv.backends.llvm import (
    blocks,
    conv,
    depthwise,
    dots,
    lines,
    matrix,
    matvec,
    normalise,
    pointwise,
    pool,
    pruned,
    resample,
    scatter,
    separable,
    strips,
    winograd,
)
from skimconv.backends.llvm.conv.gradients import DirectGradients
from skimconv.backends.llvm.pointwise.transposing import ChannelsLast, Transposing
from skimconv.backends.llvm.pruned.densifying import densify
from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.sparse import LlvmNeighbours
from skimconv.backends.llvm.strips.restriping import Restripe
from skimconv.backends.llvm.winograd.blocked import BlockedWinograd2, BlockedWinograd4
from skimconv.backends.pool_adapters import AsPool, InPieces
from skimconv.backends.torch import apply, dense, unfolded
from skimconv.backends.torch import blocks as torch_blocks
from skimconv.backends.torch import pool as torch_pool
from skimconv.backends.torch import pruned as torch_pruned
from skimconv.backends.torch.region import TorchRegion
from skimconv.backends.torch.sparse import TorchNeighbours
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.failure import KernelError
from skimconv.core.machine import GPU, Machine
from skimconv.core.neighbours import NeighbourMap
from skimconv.core.plan import Algorithm, Choice
from skimconv.core.problem import Problem
from skimconv.core.region import Region
from skimconv.jit.target import current_machine

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

# As an operator's `backend`: whichever is current when a captured graph runs.
CURRENT = "current"

_given_up: set[str] = set()  # the backends that "auto" no longer uses


@dataclass(eq=False)
class Selector:
    algorithms: Sequence[Algorithm]
    region: type[Region]
    neighbour_maps: Sequence[type[NeighbourMap]]  # the first that fits is taken, or the last
    is_forced: bool
    machine: Callable[[], Machine] = current_machine
    policy: type[Choice[Any, Any]] = Choice
    has_kernels: bool = True  # which gain from buffers and from pruned weights in a model
    _choices: Cache[Any, Choice[Any, Any]] = field(init=False, default_factory=lambda: Cache(1024))

    def choice(self, problem: Problem[I, R]) -> Choice[I, R]:
        machine = self.machine()
        if (found := self._choices.get(key := (problem, machine))) is None:
            algorithms = [dense.Empty] if problem.is_empty else self.algorithms
            found = self._choices.put(key, self.policy(problem, machine, algorithms))
        return found

    @property
    def chains_regions(self) -> bool:
        """Whether a model's regions can be worked out inside its chain."""
        return self.region is LlvmRegion

    def neighbour_map(self, entries: int) -> type[NeighbourMap]:
        *preferred, last = self.neighbour_maps
        return next((each for each in preferred if each.fits(entries)), last)


def _also(adapter: Any, algorithms: list[Algorithm], *parts: object) -> list[Algorithm]:
    """Each algorithm as it is, and behind the adapter."""
    return algorithms + [adapter.using(each, *parts) for each in algorithms]


def _torch_convolutions(direct: Algorithm, region: type[Region]) -> list[Algorithm]:
    return [dense.Dense, AroundOutliers.using(direct, region), dense.DenseGradients]


def _pools(algorithms: list[Algorithm]) -> list[Algorithm]:
    return _also(AsPool, algorithms)


def _cpu(is_forced: bool) -> Selector:
    plain: list[Algorithm] = [conv.Direct, winograd.Winograd2]
    within_windows = _also(ChannelsLast, plain) + _also(Padded, [depthwise.Depthwise])
    forward = within_windows + _also(ChannelsLast, [winograd.Winograd4.using(plain)])
    gradients: list[Algorithm] = [DirectGradients.using(forward), depthwise.DepthwiseGradients]
    convolutions = forward + _also(Padded, gradients)
    convolutions += [matrix.MatrixProduct, separable.DepthwiseLines, dots.Dots]
    convolutions += [lines.FewInputs, lines.FewOutputs, BlockedWinograd2]
    convolutions.append(BlockedWinograd4.using(plain))
    sparse_forward: list[Algorithm] = [pruned.PrunedTiles, scatter.Scatter]
    sparse_forward += [matvec.MatVec, matvec.ExpandingMatVec]
    sparse_gradients = [
        each.using(sparse_forward) for each in (pruned.PrunedGradients, scatter.ScatterGradients)
    ]
    others = _also(Padded, sparse_forward + sparse_gradients)
    others += _pools(_also(InPieces, [pool.PoolLines]))
    others += [pointwise.Elementwise, Transposing, blocks.MoveBlocks]
    others += [resample.Resample, resample.ResamplePlanes]
    others += [normalise.AlongRows, normalise.AcrossRows, normalise.SoftmaxAcross]
    others += [matrix.FormulaAndMatrix, separable.Separable, strips.StripTiles, Restripe]
    if is_forced:
        others += [LastResort(apply.Whole), LastResort(apply.OnChunks)]
    else:
        convolutions += [Everywhere.using(each) for each in within_windows]
        convolutions += [*_torch_convolutions(conv.Direct, LlvmRegion), dense.Linear]
        convolutions = _also(Densified, convolutions, densify)
        others += [*_pools([torch_pool.NativePool]), apply.Whole, apply.OnChunks]
    return Selector(
        [*convolutions, *others, OneByOne.using(convolutions + others)],
        LlvmRegion,
        [LlvmNeighbours],
        is_forced,
    )


@functools.cache
def _gpu(is_forced: bool) -> Selector:
    from skimconv.backends.triton import blocks, conv, depthwise, pointwise, pool, pruned
    from skimconv.backends.triton.region import TritonRegion
    from skimconv.backends.triton.sparse import TritonNeighbours

    gradients: list[Algorithm] = [
        conv.DirectGradients.using([conv.Adjoint]),
        depthwise.DepthwiseGradients.using([depthwise.Adjoint]),
    ]
    convolutions: list[Algorithm] = [conv.Direct, *_also(Padded, [depthwise.Depthwise, *gradients])]
    others: list[Algorithm] = _also(
        Padded, [pruned.Pruned, pruned.PrunedGradients.using([pruned.Pruned])]
    )
    others += _pools(_also(InPieces, [pool.PoolBoxes]))
    others += [pointwise.Affine, blocks.MoveBlocks, LastResort(apply.Whole, math.inf)]
    if is_forced:
        return Selector(convolutions + others, TritonRegion, [TritonNeighbours], True, lambda: GPU)
    convolutions += _torch_convolutions(conv.Direct, TritonRegion)
    algorithms: list[Algorithm] = [*_also(Densified, convolutions), *others]
    algorithms += _pools([torch_pool.NativePool])
    maps = TritonNeighbours, TorchNeighbours
    return Selector(algorithms, TritonRegion, maps, False, lambda: GPU, TimedChoice)


def _plain_torch(is_forced: bool) -> Selector:
    convolutions = _torch_convolutions(unfolded.Unfolded, TorchRegion)
    convolutions += [unfolded.Unfolded, *_also(Padded, [unfolded.UnfoldedGradients])]
    algorithms = _also(Densified, convolutions)
    algorithms += _also(Padded, [torch_pruned.Products, torch_pruned.ProductsGradients])
    algorithms += _pools([torch_pool.NativePool, *_also(InPieces, [torch_pool.PoolByAxes])])
    algorithms += [apply.Whole, apply.OnChunks, torch_blocks.MoveBlocks]
    return Selector(algorithms, TorchRegion, [TorchNeighbours], is_forced, has_kernels=False)


CPU, LLVM = _cpu(is_forced=False), _cpu(is_forced=True)
ANY_DEVICE, TORCH = _plain_torch(is_forced=False), _plain_torch(is_forced=True)


def backend_argument() -> str:
    """What a public function gives its operator."""
    return CURRENT if torch.compiler.is_compiling() else current_backend()


def selector_for(x: Tensor, backend: str = CURRENT) -> Selector:
    """For tensors on the device of `x`."""
    name = current_backend() if backend == CURRENT else backend
    if name == "auto":
        return _automatic(x)
    check_backend(name)
    if name == "llvm" and not x.is_cpu:
        raise ValueError(f'x is on {x.device}, but the "llvm" backend runs on the CPU only')
    if name != "triton":
        return LLVM if name == "llvm" else TORCH
    if reason := triton.obstacle(x.device):
        raise ValueError(f'x is on {x.device}, where the "triton" backend cannot run: {reason}')
    return _gpu(is_forced=True)


def _automatic(x: Tensor) -> Selector:
    if x.is_cpu:
        return ANY_DEVICE if "llvm" in _given_up else CPU
    is_plain = "triton" in _given_up or triton.obstacle(x.device)
    return ANY_DEVICE if is_plain else _gpu(is_forced=False)


def fall_back(error: KernelError, backend: str = CURRENT) -> None:
    """After this the failed call may be made once more, with a new selector."""
    if (name := current_backend() if backend == CURRENT else backend) != "auto":
        advice = 'The "auto" and "torch" backends work without it'
        raise RuntimeError(f'backend is "{name}", but {error}. {advice}') from error
    if error.backend not in _given_up:
        device = "CPU" if error.backend == "llvm" else "GPU"
        message = f"skimconv falls back to plain PyTorch on the {device}, since {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        _given_up.add(error.backend)


def with_fallback(call: Callable[[], R]) -> R:
    """For a call that asks for its selector itself, and may be made twice."""
    try:
        return call()
    except KernelError as error:
        fall_back(error)
    return call()


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation, which only plain PyTorch supports."""
    if not (private.has_transforms() or private.has_dual_level()):
        return False
    if not torch.compiler.is_compiling() and (name := current_backend()) in ("llvm", "triton"):
        raise ValueError(
            f'backend is "{name}", but torch.func and forward-mode derivatives need "auto" or '
            '"torch"'
        )
    return True
