"""A neighbour map as lists of pairs, and the launches along it."""

from array import array
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.sparse import channel_kernels, kernel, neighbours
from skimconv.backends.llvm.sparse.neighbours import BLOCK_ROWS
from skimconv.backends.llvm.sparse.nonzero_kernels import conv_of_nonzeros
from skimconv.backends.llvm.sparse.nonzeros import marked, pays_to_skip, tile_for
from skimconv.core import memory, workspace
from skimconv.core.layout import dense_spec, spec_of
from skimconv.core.machine import Tile
from skimconv.core.neighbours import FusingMap, RowEpilogue
from skimconv.geometry import Geometry
from skimconv.jit import threads
from skimconv.jit.target import current_machine
from skimconv.jit.types import TYPE_OF
from skimconv.operands.sites import Sites

# A tap's panel is used for a whole block, so a slab may lie in L3; then rows are fetched only once.
_SLAB_SHARE = 2.0  # of L2
_ELEMENT_PRODUCTS = 4  # the time of one channel of a pair in per-channel kernels
_PLAIN = RowEpilogue()


class LlvmNeighbours(FusingMap):
    """Pairs are grouped by block of targets, then by tap, and there ascend by target."""

    pairs: Tensor  # int32 [pairs, 2]: source row and target row
    starts: Tensor  # int64 [blocks, taps + 1]: where each tap's pairs begin, and the last's end

    def __init__(
        self, source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None
    ) -> None:
        super().__init__(source, target, geometry, taps)
        self.pairs, self.starts = neighbours.find(source, target, geometry, taps)

    reached_keys = staticmethod(neighbours.reached_keys)

    @property
    def pair_count(self) -> int:
        return len(self.pairs)

    def fused_conv(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: int,
        inputs_first: bool,
        epilogue: RowEpilogue,
        packed: dict[Hashable, Tensor] | None,
    ) -> Tensor:
        x, inputs = features.contiguous(), features.shape[1]
        outputs = weight.shape[1] * groups if inputs_first else weight.shape[0]
        bias, known = None if bias is None else bias.contiguous(), {} if packed is None else packed
        if groups == inputs > 1:
            x = x if outputs == inputs else x.repeat_interleave(outputs // inputs, 1)
            if "by tap" not in known:
                known["by tap"] = weight.reshape(outputs, self.taps).T.contiguous()
            return _per_channel(x, known["by tap"], bias, self, False, epilogue)
        dtype, activation = TYPE_OF[x.dtype], epilogue.activation
        if groups > 1 or not pays_to_skip(x, weight, outputs, self.pair_count, known):
            tiled, slabs = _tiling(x, outputs, groups, self)
            variant, own = kernel.sparse_conv(dtype, tiled.tile, activation), {}
        else:
            tiled, slabs = _tiling(x, outputs, groups, self, tile_for(outputs, current_machine()))
            variant = conv_of_nonzeros(dtype, tiled.tile.vectors, activation)
            own = {"marks": marked(x), "x_rows": len(x)}
        out, parts = _fresh(x, self.targets, outputs), _parts(self, inputs * outputs // groups)
        arguments = {
            **own,
            "x": x,
            "weight": weight,
            "bias": bias,
            "out": out,
            "kept": None,
            "x_row": inputs,
            "out_row": outputs,
            "panel_count": tiled.panels,
            "slab_panels": tiled.fitting,
            "slab": tiled.fitting * tiled.panel_size * (packed is None),
            "held": tiled.fitting * (BLOCK_ROWS + 1) * tiled.width,
            **_finish(epilogue),
            **_map(self, parts),
            **describe_weight((range(self.taps),), spec_of(weight), groups, inputs_first),
        }
        if packed is not None:
            if (key := tiled.width) not in packed:
                kept = x.new_empty(tiled.panels * tiled.panel_size, dtype=memory.wide_dtype(x))
                variant.launch(slabs, **arguments | {"kept": kept, "parts": 1, "targets": 0})
                packed[key] = kept
            arguments |= {"kept": packed[key], "weight": None}
        variant.launch(slabs * parts, **arguments)
        return out

    def weight_gradient(self, grad: Tensor, features: Tensor, groups: int) -> Tensor:
        x, grad, dtype = features.contiguous(), grad.contiguous(), TYPE_OF[features.dtype]
        inputs, outputs, wide = x.shape[1], grad.shape[1], memory.wide_dtype(x)
        if groups == inputs > 1:
            x = x if outputs == inputs else x.repeat_interleave(outputs // inputs, 1)
            parts = _parts(self, outputs * _ELEMENT_PRODUCTS, most_per_thread=4)
            sums = x.new_zeros((parts, self.taps, outputs), dtype=wide)
            channel_kernels.sparse_depthwise_gradient(dtype, _run(x)).launch(
                parts,
                x=x,
                grad=grad,
                sums=sums,
                channels=outputs,
                cursors=self.taps,
                **_map(self, parts),
            )
            return sums.sum(0).T.unsqueeze(1).to(x.dtype).contiguous()
        tiled, slabs = _tiling(x, outputs, groups, self)
        parts = tiling.ceil_div(_parts(self, inputs * outputs // groups, most_per_thread=4), slabs)
        result = dense_spec((outputs, inputs // groups, self.taps), False, wide)
        sums = x.new_empty((parts, *result.shape), dtype=wide)
        tail = inputs // groups % tiled.tile.rows
        kernel.sparse_weight_gradient(dtype, tiled.tile, tail).launch(
            slabs * parts,
            x=x,
            grad=grad,
            grad_weight=sums,
            x_row=inputs,
            grad_row=outputs,
            weight_part=sums[0].numel(),
            panel_count=tiled.panels,
            slab_panels=tiled.fitting,
            slab=tiled.fitting * tiled.panel_size,
            held=BLOCK_ROWS * tiled.width,
            offsets=BLOCK_ROWS,
            **_map(self, parts),
            **describe_weight((range(self.taps),), result, groups, False),
        )
        return sums.sum(0).to(x.dtype)

    def pruned_conv(
        self,
        features: Tensor,
        values: Tensor,
        entries: Tensor,
        out_channels: int,
        bias: Tensor | None,
    ) -> Tensor:
        out = features.new_zeros((self.targets, out_channels), dtype=memory.wide_dtype(features))
        order, parts = (
            entries[2].argsort(stable=True),
            _parts(self, _scalar_products(entries, self)),
        )
        _launch_pruned(
            features, out, values[order], entries[:, order], self, parts, for_values=False
        )
        return (out if bias is None else out.add_(bias)).to(features.dtype)

    def pruned_gradient(self, grad: Tensor, features: Tensor, entries: Tensor) -> Tensor:
        order = entries[2].argsort(stable=True)
        parts = _parts(self, _scalar_products(entries, self), most_per_thread=2)
        sums = features.new_zeros((parts, len(order)), dtype=memory.wide_dtype(features))
        _launch_pruned(
            features, grad.contiguous(), sums, entries[:, order], self, parts, for_values=True
        )
        return features.new_empty(len(order)).index_copy_(0, order, sums.sum(0).to(features.dtype))

    def sum_pool(self, features: Tensor) -> Tensor:
        ones = features.new_ones((self.taps, features.shape[1]))
        return _per_channel(features, ones, None, self, routed=False)

    def max_pool(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x, channels = features.contiguous(), features.shape[1]
        out = _fresh(x, self.targets, channels)
        winners = _fresh(x, self.targets, channels, torch.int32)
        parts = _parts(self, channels * _ELEMENT_PRODUCTS)
        channel_kernels.sparse_max(TYPE_OF[x.dtype]).launch(
            parts, x=x, out=out, winners=winners, channels=channels, **_map(self, parts)
        )
        return out, winners

    def max_pool_gradient(self, grad: Tensor, winners: Tensor) -> Tensor:
        return _per_channel(grad, winners, None, self, routed=True)


def _parts(pairs: LlvmNeighbours, products: int, most_per_thread: int = 16) -> int:
    """Into how many parts to cut the blocks, given the multiply-adds of one pair."""
    tasks = tiling.task_count(len(pairs.pairs) * products, threads.count())
    return max(min(tasks, most_per_thread * threads.count(), len(pairs.starts)), 1)


def _map(pairs: LlvmNeighbours, parts: int) -> dict[str, Any]:
    return {
        "pairs": pairs.pairs,
        "starts": pairs.starts,
        "taps": pairs.taps,
        "block_rows": BLOCK_ROWS,
        "targets": pairs.targets,
        "parts": parts,
    }


def _finish(epilogue: RowEpilogue) -> dict[str, Any]:
    mean, variance, weight, bias, eps, residual, _ = epilogue
    norm = {"mean": mean, "variance": variance, "norm_weight": weight, "norm_bias": bias}
    sizes = dict.fromkeys(("norm_channels", "scale", "shift"), 0 if mean is None else mean.numel())
    return {**norm, **sizes, "eps": array("d", [eps]), "residual": residual}


def _run(x: Tensor) -> int:
    return channel_kernels.run_for(x.shape[1], current_machine().lanes(x.dtype))


def _fresh(like: Tensor, rows: int, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    return workspace.empty(like, (rows, channels), dtype)


def _tiling(
    x: Tensor, outputs: int, groups: int, pairs: LlvmNeighbours, tile: Tile | None = None
) -> tuple[tiling.Tiling, int]:
    """Also the number of slabs, which is enough for the threads however few blocks there are."""
    depth = pairs.taps * x.shape[1] // groups
    tiled = tiling.tiling(current_machine(), x.dtype, groups, outputs, depth, _SLAB_SHARE, tile)
    wanted = tiling.ceil_div(threads.count(), max(len(pairs.starts), 1))
    fitting = min(tiled.fitting, tiling.ceil_div(tiled.panels, wanted), 16)
    slabs = tiling.ceil_div(tiled.panels, fitting)
    return tiled._replace(fitting=tiling.ceil_div(tiled.panels, slabs)), slabs


def _per_channel(
    x: Tensor,
    factors: Tensor,
    bias: Tensor | None,
    pairs: LlvmNeighbours,
    routed: bool,
    epilogue: RowEpilogue = _PLAIN,
) -> Tensor:
    channels = x.shape[1]
    out, parts = _fresh(x, pairs.targets, channels), _parts(pairs, channels * _ELEMENT_PRODUCTS)
    channel_kernels.sparse_depthwise(TYPE_OF[x.dtype], _run(x), routed, epilogue.activation).launch(
        parts,
        x=x.contiguous(),
        factors=factors.contiguous(),
        bias=bias,
        out=out,
        channels=channels,
        **_finish(epilogue),
        ends=BLOCK_ROWS,
        entries=2 * min(len(pairs.pairs), BLOCK_ROWS * pairs.taps),
        **_map(pairs, parts),
    )
    return out


def _launch_pruned(
    x: Tensor,
    out: Tensor,
    values: Tensor,
    entries: Tensor,
    pairs: LlvmNeighbours,
    parts: int,
    for_values: bool,
) -> None:
    """`entries` are sorted by tap."""
    kernel.sparse_pruned(TYPE_OF[x.dtype], for_values).launch(
        parts,
        x=x.contiguous(),
        out=out,
        values=values,
        tap_starts=torch.searchsorted(
            entries[2].contiguous(), torch.arange(pairs.taps + 1, device="cpu")
        ),
        channels=entries[:2].T.contiguous(),
        x_row=x.shape[1],
        out_row=out.shape[1],
        **_map(pairs, parts),
    )


def _scalar_products(entries: Tensor, pairs: LlvmNeighbours) -> int:
    return 24 * tiling.ceil_div(entries.shape[1], max(pairs.taps, 1))
