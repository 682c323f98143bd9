"""A step is a node with its route chosen and all but its tensors and its region bound."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

from torch import Tensor

from skimconv.backends.engines import Engine
from skimconv.backends.torch.padding import pad
from skimconv.backends.torch.region import chunks, read, write
from skimconv.compiler import plain
from skimconv.compiler.graph import Affine, Conv, Node, PerPixel
from skimconv.compiler.regions import Region
from skimconv.operands.pruned import PrunedWeight

_MOST_GATHERED_SHARE = 0.4  # gathering and scattering rows costs more than most operations


def share_of(region: Region) -> float:
    """Waits for the device if the count is there, which only a profile may do."""
    if region is None:
        return 1.0
    share = region.share
    return float(region.flags.float().mean()) if share is None else share


class Step:
    """Call it with its region, its buffer and the node's inputs, for the node's result."""

    # Whether it writes the region, and only that, into a buffer. Otherwise it computes everything.
    fills: ClassVar[bool] = True
    route, reason = "", ""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __call__(self, region: Region, out: Any, *inputs: Any) -> Any:
        raise NotImplementedError

    @property
    def constants(self) -> tuple[Tensor | None, ...] | None:
        """What its kernels read beside the inputs, if a call in full is nothing but launches."""
        return None

    def computed_share(self, region: Region) -> float:
        """Of the output's pixels, in the call just made with `region`."""
        return share_of(region) if self.fills and self.route != "torch" else 1.0


class Whole(Step):
    fills = False

    def __init__(self, node: Node, function: Callable[..., Any], route: str, reason: str) -> None:
        self.node, self._function, self.route, self.reason = node, function, route, reason

    def __call__(self, region: Region, out: None, *inputs: Any) -> Any:
        return self._function(*inputs)


class Gathered(Step):
    """A per-pixel operation of PyTorch on the rows of the region. `out` is channels-last."""

    node: PerPixel
    route, reason = "torch", "per pixel, on the gathered region"

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        if share_of(region) > _MOST_GATHERED_SHARE:
            return out.copy_(self.node.function(*inputs))
        self._gather(region, out, inputs)
        return out

    def _gather(self, region: Any, out: Tensor, inputs: tuple[Tensor, ...]) -> None:
        rows = region.listed()
        picked = [x.movedim(1, -1).flatten(0, -2).index_select(0, rows) for x in inputs]
        out.movedim(1, -1).view(-1, out.shape[1]).index_copy_(0, rows, self._on_rows(picked))

    def _on_rows(self, inputs: list[Tensor]) -> Tensor:
        ones = [1] * (len(self.node.output.shape) - 2)
        result: Tensor = self.node.function(*(x.view(*x.shape, *ones) for x in inputs))
        return result.flatten(1)

    def computed_share(self, region: Region) -> float:
        return 1.0 if (share := share_of(region)) > _MOST_GATHERED_SHARE else share


class GatheredInChunks(Gathered):
    """The same in a few fixed shapes, for any device."""

    def _gather(self, region: Any, out: Tensor, inputs: tuple[Tensor, ...]) -> None:
        channels = max(each.shape[1] for each in (out, *inputs))
        for chunk in chunks(region, (len(out), *out.shape[2:]), 1, channels, out):
            rows = self._on_rows([read(x, chunk.place) for x in inputs])
            write(out, chunk.place, chunk.repeating(rows))


class _OnEngine(Step):
    def __init__(self, node: Node, engine: Engine) -> None:
        self.node, self._engine = node, engine


class Pixels(_OnEngine):
    node: Affine
    route, reason = "per-pixel", "no convolution before it can take it"

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node, residual = self.node, inputs[1] if len(inputs) > 1 else None
        if region is None and inputs[0].stride(-1) == out.stride(-1) == 1 and out.shape[-1] > 1:
            return out.copy_(plain.affine(node, *inputs))  # the kernel's vectors are of channels
        self._engine.pixels.affine(
            inputs[0], region, out, node.scaling, residual, node.slopes, node.activation
        )
        return out


class Dense(_OnEngine):
    node: Conv
    route, reason = "gather", "dense weight"

    @functools.cached_property
    def _packings(self) -> dict[Hashable, Tensor]:
        return {}

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self.node.weight, self.node.bias, *self._packings.values()

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node = self.node
        residual = self._laid_out_like(out, region, inputs[1]) if len(inputs) > 1 else None
        operands = inputs[0], node.weight, node.bias, node.geometry, region, out
        self._engine.gather.conv(
            *operands, node.activation, residual, self._packings, node.rounding
        )
        return out

    def _laid_out_like(self, out: Tensor, region: Region, residual: Tensor) -> Tensor:
        if residual.stride() == out.stride():
            return residual
        copy = out.new_empty_strided(out.shape, out.stride())
        if region is None:
            return copy.copy_(residual)
        self._engine.pixels.affine(residual, region, copy)
        return copy


class Chosen(Dense):
    """Each call takes the step that `choose` gives for its input and its region."""

    def __init__(self, usual: Step, choose: Callable[[Tensor, Region], Step]) -> None:
        assert isinstance(usual.node, Conv)
        self.node, self._choose = usual.node, choose
        self.route, self.reason = usual.route, usual.reason
        self._usual = usual

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self._usual.constants or ()

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        step = self._choose(inputs[0], region)
        self.route, self.reason = step.route, step.reason
        step(region, out, *inputs)
        return out


class Rehearsed(Chosen):
    """Its first call with a region also runs every step that another region could choose.

    So no later call has to compile, or to wait for a table's copy to the device.
    """

    def __init__(
        self,
        usual: Step,
        choose: Callable[[Tensor, Region], Step],
        rivals: Callable[[Tensor], Iterable[Step]],
    ) -> None:
        super().__init__(usual, choose)
        self._rivals, self._is_rehearsed = rivals, False

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        if region is not None and not self._is_rehearsed:
            for step in self._rivals(inputs[0]):
                step(region, out, *inputs)
            self._is_rehearsed = True
        return super().__call__(region, out, *inputs)


class Depthwise(_OnEngine):
    node: Conv
    route, reason = "depthwise", "one input channel in each group"

    def __init__(self, node: Conv, engine: Engine) -> None:
        super().__init__(node, engine)
        node.weight = node.weight.contiguous()

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self.node.weight, self.node.bias

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node, x, geometry = self.node, inputs[0], self.node.geometry
        if geometry.padding_mode != "zeros":
            x, geometry = pad(x, geometry), geometry.padded()
        depthwise = self._engine.depthwise
        depthwise.conv(x, node.weight, node.bias, geometry, region, out, node.activation)
        return out


class Pruned(Dense):
    """Where a region is scattered over most tiles, the gather kernel skips more, unless forced."""

    def __init__(self, node: Conv, engine: Engine, weight: PrunedWeight, is_forced: bool) -> None:
        self.node, self._engine, self._weight, self._is_forced = node, engine, weight, is_forced
        self.route, self.reason = self._own = "pruned", f"{1 - weight.density:.0%} zeros"

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self._weight.values, self.node.bias

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node, x, geometry = self.node, inputs[0], self.node.geometry
        values, pattern, pruned = self._weight.values, self._weight.pattern, self._engine.pruned
        if geometry.padding_mode != "zeros":
            x, geometry = pad(x, geometry), geometry.padded()
        may_choose = region is not None and not self._is_forced
        if may_choose and pruned.relative_cost(x, pattern, geometry, region) > share_of(region):
            self.route, self.reason = Dense.route, "the region is too scattered for tiles"
            return super().__call__(region, out, *inputs)
        self.route, self.reason = self._own
        residual = self._laid_out_like(out, region, inputs[1]) if len(inputs) > 1 else None
        pruned.conv(x, values, pattern, node.bias, geometry, region, out, node.activation, residual)
        return out
