"""A neighbour map as a table of each target's source for each tap, and the launches along it."""

from typing import Any

import torch
from torch import Tensor

from skimconv.backends.torch.sparse import TorchNeighbours
from skimconv.backends.triton import arguments, tiles
from skimconv.backends.triton.arguments import constant, vector
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.pruned import ENTRIES, by_output
from skimconv.backends.triton.sparse import kernel as kernels
from skimconv.backends.triton.sparse import neighbour_kernels
from skimconv.backends.triton.sparse.neighbour_kernels import Neighbours
from skimconv.backends.triton.tiles import SPARSE_ROWS
from skimconv.core.cache import lazy
from skimconv.core.memory import wide_dtype
from skimconv.core.neighbours import NeighbourMap
from skimconv.core.precision import tf32_rule
from skimconv.geometry import Geometry
from skimconv.operands.sites import Sites

_CHANNELS, _TAPS_TOGETHER = 32, 8
_MOST_ENTRIES = 2**28  # a gigabyte


class TritonNeighbours(NeighbourMap):
    def __init__(
        self, source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None
    ) -> None:
        super().__init__(source, target, geometry, taps)
        self.tiles, like = ceil_div(self.targets, SPARSE_ROWS), target.keys
        table = like.new_empty((self.targets, self.taps), dtype=torch.int32)
        signatures, (keys, rows) = torch.empty_like(like), source.ascending
        shared = {"table": table, "targets": self.targets, "taps": self.taps}
        axes = *zip(*geometry.axes, strict=True), constant(geometry.transposed)
        shape = {"ROWS": SPARSE_ROWS, "TAPS": _TAPS_TOGETHER}
        launch(
            neighbour_kernels.find_neighbours,
            self.tiles,
            like.device,
            target_keys=target.keys,
            source_keys=keys,
            source_rows=rows,
            kernel_taps=taps,
            signatures=signatures,
            axes=neighbour_kernels.Axes._make(axes),
            sources=len(source),
            halvings=max(len(source) - 1, 0).bit_length(),
            **shared,
            **shape,
        )
        order = signatures.argsort(stable=True)
        used, counts = table.new_empty((self.tiles, self.taps)), table.new_empty(self.tiles)
        self._is_used = torch.empty_like(used, dtype=torch.bool)
        lists = {"order": order, "used": used, "used_counts": counts, "is_used": self._is_used}
        launch(neighbour_kernels.list_taps, self.tiles, like.device, **lists, **shared, **shape)
        self.by_tile = Neighbours(table, order, used, counts, self.taps, constant(SPARSE_ROWS))

    @lazy
    def by_tap(self) -> Neighbours:
        """With the tiles of each tap as its lists."""
        is_unused = (~self._is_used.T).contiguous().view(torch.uint8)
        lists = is_unused.argsort(dim=1, stable=True).contiguous()
        return self.by_tile._replace(lists=lists, counts=self._is_used.sum(0))

    @staticmethod
    def fits(entries: int) -> bool:
        return entries <= _MOST_ENTRIES

    reached_keys = staticmethod(TorchNeighbours.reached_keys)  # sorting is all it does

    @property
    def pair_count(self) -> int:
        return int((self.by_tile.table >= 0).sum())

    def conv(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: int,
        inputs_first: bool,
    ) -> Tensor:
        grouped = arguments.by_output(weight, groups, inputs_first)
        outputs, inputs = grouped.shape[1:3]
        if inputs == 1 < groups:
            factors = grouped.reshape(groups * outputs, self.taps).T
            return _per_channel(_repeated(features, groups * outputs), self, factors, bias)
        product, step = _product(features, inputs, outputs, groups)
        return _over_tiles(
            kernels.sparse_conv,
            groups * ceil_div(outputs, product["OUTPUTS"]),
            self,
            features.new_empty((self.targets, groups * outputs)),
            weight=arguments.packed(grouped),
            bias=_contiguous(bias),
            STEP=step,
            **product,
        )

    def weight_gradient(self, grad: Tensor, features: Tensor, groups: int) -> Tensor:
        grad, inputs, channels = grad.contiguous(), features.shape[1] // groups, grad.shape[1]
        if inputs == 1 < groups:
            found = _summed(
                kernels.sparse_depthwise_gradient,
                self.taps * ceil_div(channels, _CHANNELS),
                (self.taps, channels),
                self,
                _repeated(features, channels),
                grad=grad,
                channels=channels,
                CHANNELS=_CHANNELS,
            )
            return found.T.unsqueeze(1).contiguous()
        product, _ = _product(features, inputs, channels // groups, groups)
        squares = ceil_div(channels // groups, product["OUTPUTS"]) * ceil_div(
            inputs, product["OUTPUTS"]
        )
        kernel, shape = kernels.sparse_weight_gradient, (channels, self.taps, inputs)
        found = _summed(kernel, self.taps * groups * squares, shape, self, grad=grad, **product)
        return found.transpose(1, 2).contiguous()

    def pruned_conv(
        self,
        features: Tensor,
        values: Tensor,
        entries: Tensor,
        out_channels: int,
        bias: Tensor | None,
    ) -> Tensor:
        numbers = torch.arange(len(values), device=values.device)
        return _over_tiles(
            kernels.sparse_pruned,
            out_channels,
            self,
            features.new_empty((self.targets, out_channels)),
            x=features.contiguous(),
            values=values.contiguous(),
            entries=by_output(numbers, entries[0], entries[1], entries[2], out_channels),
            bias=_contiguous(bias),
            inputs=features.shape[1],
            outputs=out_channels,
            ENTRIES=ENTRIES,
        )

    def pruned_gradient(self, grad: Tensor, features: Tensor, entries: Tensor) -> Tensor:
        count = entries.shape[1]
        return _summed(
            kernels.sparse_pruned_gradient,
            ceil_div(count, ENTRIES),
            (count,),
            self,
            features.contiguous(),
            grad=grad.contiguous(),
            entries=entries.contiguous(),
            inputs=features.shape[1],
            outputs=grad.shape[1],
            entry_count=count,
            ENTRIES=ENTRIES,
        )

    def sum_pool(self, features: Tensor) -> Tensor:
        return _per_channel(features, self)

    def max_pool(self, features: Tensor) -> tuple[Tensor, Tensor]:
        winners = features.new_empty((self.targets, features.shape[1]), dtype=torch.int32)
        return _by_channels(kernels.sparse_max, features, self, winners=winners), winners

    def max_pool_gradient(self, grad: Tensor, winners: Tensor) -> Tensor:
        return _per_channel(grad, self, winners=winners)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _repeated(x: Tensor, channels: int) -> Tensor:
    """Each channel as often as a depthwise multiplier uses it."""
    return x[:, :, None].expand(-1, -1, channels // x.shape[1]).flatten(1).contiguous()


def _product(x: Tensor, inputs: int, outputs: int, groups: int) -> tuple[dict[str, Any], int]:
    """What both kernels of products take, and the step."""
    card, width = card_of(x.device), vector(x, inputs, outputs)
    tiling = tiles.sparse_product(inputs, outputs, width, x.dtype, card, tf32_rule()())
    counts = {"groups": groups, "inputs": inputs, "outputs": outputs}
    return {"x": x.contiguous(), "VECTOR": width, **counts, **tiling.options}, tiling.step


def _over_tiles(
    kernel: Any, each: int, pairs: TritonNeighbours, out: Tensor, **rest: Any
) -> Tensor:
    """With `each` programs for each tile of targets."""
    known = {"neighbours": pairs.by_tile, "targets": pairs.targets}
    launch(kernel, pairs.tiles * each, out.device, out=out, **known, **rest)
    return out


def _summed(
    kernel: Any,
    programs: int,
    shape: tuple[int, ...],
    pairs: TritonNeighbours,
    x: Tensor,
    **rest: Any,
) -> Tensor:
    """A result of `shape` that takes `programs` programs, from a reduction split over the tiles."""
    parts = tiles.parts(max(programs, 1), pairs.tiles, card_of(x.device))
    partial = x.new_empty((parts, *shape), dtype=wide_dtype(x))
    known = {"neighbours": pairs.by_tap, "targets": pairs.targets, "parts": parts}
    launch(kernel, parts * programs, x.device, x=x, partial=partial, **known, **rest)
    return partial.sum(0).to(x.dtype)


def _by_channels(kernel: Any, x: Tensor, pairs: TritonNeighbours, **rest: Any) -> Tensor:
    channels = x.shape[1]
    out = x.new_empty((pairs.targets, channels))
    known = {"channels": channels, "CHANNELS": _CHANNELS}
    return _over_tiles(
        kernel, ceil_div(channels, _CHANNELS), pairs, out, x=x.contiguous(), **known, **rest
    )


def _per_channel(
    x: Tensor,
    pairs: TritonNeighbours,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    winners: Tensor | None = None,
) -> Tensor:
    optional = {"weight": weight, "bias": bias, "winners": winners}
    given = {name: _contiguous(each) for name, each in optional.items()}
    return _by_channels(kernels.sparse_depthwise, x, pairs, **given)
