"""Runs the sparse layers of a wrapper's model: fused, and on weights that are packed once."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skimconv.backends.torch.epilogue import finished
from skimconv.core import private
from skimconv.core.checks import check_memory
from skimconv.core.memory import wide_dtype
from skimconv.core.neighbours import FusingMap, NeighbourMap, RowEpilogue
from skimconv.core.workspace import Workspace
from skimconv.models.sparse.deferring import Deferring
from skimconv.models.sparse.log import Entry, Log
from skimconv.models.sparse.promise import plain
from skimconv.models.sparse.steps import Activate, Norm, Residual, Step
from skimconv.models.sparse.weights import Weights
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

    def __init__(self, model: nn.Module, written: set[torch.UntypedStorage], exact: bool) -> None:
        self._weights, self._workspace = Weights(model, written), Workspace()
        self._deferring, self._own_modes = Deferring(exact, self._weights.note_exposed), 0
        self.is_used = False  # whether the model has any sparse layer
        self.log: Log | None = None

    @contextlib.contextmanager
    def running(self, own_modes: int = 0) -> Iterator[None]:
        """For a call of the model. Dispatch modes beyond the wrapper's own see every operator."""
        self._own_modes = own_modes
        with run_by(self), self._workspace.in_use(), self._deferring.during_call():
            if self.is_used:
                self._deferring.activate()
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a part of the model that is captured."""
        self._deferring.finish()
        with run_by(None):
            yield

    def enter(self, operation: Callable[..., R], *arguments: Any, **named: Any) -> R:
        self.is_used = True
        if private.dispatch_modes() > self._own_modes:
            return operation(REGISTERED, *arguments, **named)
        with private.without_function_modes(), _unwatched():
            return operation(self, *arguments, **named)

    def readable(self, x: Tensor) -> Tensor:
        self._deferring.read(x)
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
        own = weight.values if isinstance(weight, PrunedWeight) else weight
        if self.log is not None:
            entry.path, entry.weights = self._weights.path_of(own), values.numel()
            entry.dense_weights = weight.shape.numel()
        shape = len(link.target), shapes.out_channels
        fuses = issubclass(link.kind, FusingMap) and values.numel() and len(link.target)
        if not (fuses and isinstance(product, DenseProduct)) or _is_differentiated():
            with self._timing(entry, "products"):
                return link.target, convolve(product, features, values, bias)
        compute = functools.partial(self._fused, entry, product, features, values, bias)
        layer = self._weights.path_of(own), own.storage_offset(), own.shape
        return link.target, self._deferring.convolve(layer, features, shape, compute)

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
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        steps: Sequence[Step],
    ) -> Tensor:
        link = product.link
        with self._timing(entry, "products"), private.without_autocast(), _unwatched():
            features = checked("x", features, (len(link.source), product.in_channels))
            weight = checked("weight", weight, product.weight_shape)
            bias = None if bias is None else checked("bias", bias, (product.out_channels,))
            settings = product.groups, link.geometry.transposed
            packed = self._weights.packed(settings, weight, bias)
            epilogue = _epilogue(steps, wide_dtype(features))

            def convolved(pairs: NeighbourMap) -> Tensor:
                if isinstance(pairs, FusingMap):
                    return pairs.fused_conv(features, weight, bias, *settings, epilogue, packed)
                return _unfused(pairs.conv(features, weight, bias, *settings), epilogue)

            y = link.compute(convolved)
        if self.log is not None:
            entry.operations[1:] = map(_name_of, steps)
        return y

    def _entry(self, operation: str) -> Entry:
        entry = Entry([operation])
        if self.log is not None:
            self.log.entries.append(entry)
        return entry

    def _mapped(self, entry: Entry, link: SiteLink) -> SiteLink:
        if self.log is not None:
            entry.link = link
            entry.pairs, entry.taps = link.compute(lambda pairs: (pairs.pair_count, pairs.taps))
        return link

    def _timing(self, entry: Entry, part: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.log is None else self.log.timing(entry, part)


def _epilogue(steps: Sequence[Step], wide: torch.dtype) -> RowEpilogue:
    epilogue = RowEpilogue()
    for step in steps:
        if isinstance(step, Norm):
            given = dict(zip(("mean", "variance", "weight", "bias"), step[:4], strict=True))
            check_memory(**given)
            own = {n: x if x is None else x.to(wide).contiguous() for n, x in given.items()}
            epilogue = epilogue._replace(**own, eps=step.eps)  # type: ignore[arg-type]
        elif isinstance(step, Residual):
            check_memory(residual=step.other)
            epilogue = epilogue._replace(residual=step.other)
        else:
            epilogue = epilogue._replace(activation=step.activation)
    return epilogue


def _unfused(sums: Tensor, epilogue: RowEpilogue) -> Tensor:
    """For the layers that were under way when a kernel could not be built."""
    y = sums.to(wide_dtype(sums))
    if epilogue.mean is not None:
        y = F.batch_norm(y, *epilogue[:4], eps=epilogue.eps)
    return finished(y, epilogue.residual, epilogue.activation).to(sums.dtype)


def _unwatched() -> Any:
    """A wrapper's own mode looks for the model's writes, and would stop the reuse of memory."""
    return (
        private.without_dispatch_modes() if private.dispatch_modes() else contextlib.nullcontext()
    )


def _is_differentiated() -> bool:
    """The model's own code may turn that on."""
    return torch.is_grad_enabled() or private.has_transforms() or private.has_dual_level()


def _name_of(step: Step) -> str:
    if not isinstance(step, Activate):
        return _STEP_NAMES[type(step)]
    return "relu" if step.activation.numbers == (0, float("inf")) else step.activation.kind
