"""Runs the sparse layers of a wrapper's model: fused, and on weights that are packed once."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from skimconv.core import private
from skimconv.core.checks import check_memory
from skimconv.core.memory import wide_dtype
from skimconv.core.neighbours import FusingMap, RowEpilogue
from skimconv.core.workspace import Workspace
from skimconv.models.sparse.constants import Constants
from skimconv.models.sparse.deferring import Deferring
from skimconv.models.sparse.log import Entry, Log
from skimconv.models.sparse.promise import plain
from skimconv.models.sparse.steps import Activate, Norm, Residual, Step
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sites import Sites
from skimconv.ops.conv.rules import Shapes
from skimconv.ops.sparse.direct import Runner, Window
from skimconv.ops.sparse.links import SiteLink
from skimconv.ops.sparse.operators import REGISTERED
from skimconv.ops.sparse.products import DenseProduct, checked, convolve
from skimconv.ops.sparse.running import run_by

R = TypeVar("R")

_STEP_NAMES = {Norm: "batch_norm", Residual: "add"}


class Fusing(Runner):
    """Only one thread may use it at a time."""

    def __init__(self, model: nn.Module, written: Set[torch.UntypedStorage], exact: bool) -> None:
        self._constants, self._deferring = Constants(model, written), Deferring(exact)
        self._workspace, self._may_defer = Workspace(), True
        self._is_watched = False
        self.is_used = False  # whether the model has any sparse layer
        self.log: Log | None = None

    def run(self, call: Callable[[], R], is_watched: bool = False) -> R:
        """What `is_watched` by a mode of the caller's must show every operator to that."""
        self._is_watched = is_watched
        with run_by(self), self._workspace.in_use():
            try:
                return call()
            except RuntimeError:
                if not self._deferring.waiting:
                    raise
            finally:
                self._deferring.finish()
            # PyTorch's own calls come after promises are kept, so an extension has met one.
            self._may_defer = False
            try:
                return call()
            except BaseException:
                self._may_defer = True  # the fault is the model's or the input's
                raise

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a part of the model that is captured."""
        self._deferring.finish()
        with run_by(None):
            yield

    def enter(self, operation: Callable[..., R], *arguments: Any, **named: Any) -> R:
        self.is_used = True
        if self._is_watched:
            return operation(REGISTERED, *arguments, **named)
        with private.without_function_modes():
            return operation(self, *arguments, **named)

    def readable(self, x: Tensor) -> Tensor:
        self._deferring.keep(x)
        return plain(x)

    def conv(
        self,
        window: Window,
        shapes: Shapes,
        features: Tensor,
        weight: Tensor | PrunedWeight,
        bias: Tensor | None,
    ) -> tuple[Sites, Tensor]:
        entry = self._entry("conv_transpose" if window.geometry.transposed else "conv")
        with self._timing(entry, "maps"):
            product, values = self.product(window, shapes, weight)
            link = self._mapped(entry, product.link)
        if self.log is not None:
            own = weight.values if isinstance(weight, PrunedWeight) else weight
            entry.path, entry.weights = self._constants.path_of(own), values.numel()
            entry.dense_weights = weight.shape.numel()
        shape = len(link.target), shapes.out_channels
        fuses = issubclass(link.kind, FusingMap) and values.numel() and len(link.target)
        if not (fuses and isinstance(product, DenseProduct)) or _is_differentiated():
            features = self.readable(features)
            with self._timing(entry, "products"):
                return link.target, convolve(product, features, values, bias)
        compute = functools.partial(self._fused, entry, product, values, bias)
        if self._may_defer and self._deferring.is_possible:
            return link.target, self._deferring.promise(features, shape, compute)
        return link.target, compute(self.readable(features), ())

    def sums(self, window: Window, features: Tensor) -> tuple[Sites, Tensor]:
        with self._pooling("sum_pool", window):
            return super().sums(window, features)

    def maxima(self, window: Window, features: Tensor) -> tuple[Sites, Tensor, Tensor]:
        with self._pooling("max_pool", window):
            return super().maxima(window, features)

    @contextlib.contextmanager
    def _pooling(self, operation: str, window: Window) -> Iterator[None]:
        with self._timing(entry := self._entry(operation), "maps"):
            self._mapped(entry, self.link(window))
        with self._timing(entry, "products"):
            yield

    def _fused(
        self,
        entry: Entry,
        product: DenseProduct,
        weight: Tensor,
        bias: Tensor | None,
        features: Tensor,
        steps: Sequence[Step],
    ) -> Tensor:
        link, constants = product.link, self._constants
        with self._timing(entry, "products"), private.without_autocast():
            features = checked("x", features, (len(link.source), product.in_channels))
            weight = checked("weight", weight, product.weight_shape)
            bias = None if bias is None else checked("bias", bias, (product.out_channels,))
            settings = product.groups, link.geometry.transposed
            packed: dict[Any, Tensor] = constants.derived(settings, (weight, bias), dict)
            neighbours = link.neighbours()
            assert isinstance(neighbours, FusingMap)
            epilogue = self._epilogue(steps, wide_dtype(features))
            y = neighbours.fused_conv(features, weight, bias, *settings, epilogue, packed)
        if self.log is not None:
            entry.operations += map(_name_of, steps)
        return y

    def _epilogue(self, steps: Sequence[Step], wide: torch.dtype) -> RowEpilogue:
        epilogue = RowEpilogue()
        for step in steps:
            if isinstance(step, Norm):
                make = functools.partial(step.scale_and_shift, wide)
                scale, shift = self._constants.derived((step.eps, wide), step[:4], make)
                epilogue = epilogue._replace(scale=scale, shift=shift)
            elif isinstance(step, Residual):
                check_memory(residual=step.other)
                epilogue = epilogue._replace(residual=step.other)
            else:
                epilogue = epilogue._replace(activation=step.activation)
        return epilogue

    def _entry(self, operation: str) -> Entry:
        entry = Entry([operation])
        if self.log is not None:
            self.log.entries.append(entry)
        return entry

    def _mapped(self, entry: Entry, link: SiteLink) -> SiteLink:
        if self.log is not None:
            neighbours = link.neighbours()
            entry.link, entry.pairs, entry.taps = link, neighbours.pair_count, neighbours.taps
        return link

    def _timing(self, entry: Entry, part: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.log is None else self.log.timing(entry, part)


def _is_differentiated() -> bool:
    """The model's own code may turn that on."""
    return torch.is_grad_enabled() or private.has_transforms() or private.has_dual_level()


def _name_of(step: Step) -> str:
    if not isinstance(step, Activate):
        return _STEP_NAMES[type(step)]
    return "relu" if step.activation.numbers == (0, float("inf")) else step.activation.kind
