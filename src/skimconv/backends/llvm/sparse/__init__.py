"""Launches the kernels for sparse input. Features are [rows, channels]; results are fresh."""

from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import tiling as plan
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.sparse import channel_kernels, kernel
from skimconv.backends.llvm.sparse.neighbours import neighbours as neighbours
from skimconv.backends.llvm.sparse.neighbours import reached_keys as reached_keys
from skimconv.core import memory
from skimconv.core.layout import dense_spec, spec_of
from skimconv.core.neighbours import PairMap
from skimconv.jit import threads
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF

# A tap's panel is used for a whole block, so a slab may lie in L3; then rows are fetched only once.
_SLAB_BYTES = 1 << 20
_ELEMENT_PRODUCTS = 4  # the time of one channel of a pair in per-channel kernels


def _parts(pairs: PairMap, products: int, most_per_thread: int = 16) -> int:
    """Into how many parts to cut the blocks, given the multiply-adds of one pair."""
    tasks = plan.task_count(len(pairs.pairs) * products, threads.count())
    return max(min(tasks, most_per_thread * threads.count(), len(pairs.starts)), 1)


def _map(pairs: PairMap, parts: int) -> dict[str, Any]:
    return {
        "pairs": pairs.pairs,
        "starts": pairs.starts,
        "taps": pairs.taps,
        "block_rows": pairs.block_rows,
        "targets": pairs.targets,
        "parts": parts,
    }


def _fresh(like: Tensor, rows: int, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    return memory.empty(like, (rows, channels), False, dtype)


def _tiling(x: Tensor, outputs: int, groups: int, pairs: PairMap) -> tuple[plan.Tiling, int]:
    """Also the number of slabs, which is enough for the threads however few blocks there are."""
    depth = pairs.taps * x.shape[1] // groups
    tiling = plan.tiling(current_target(), TYPE_OF[x.dtype], groups, outputs, depth, _SLAB_BYTES)
    wanted = plan.ceil_div(threads.count(), max(len(pairs.starts), 1))
    fitting = min(tiling.fitting, plan.ceil_div(tiling.panels, wanted), 16)
    slabs = plan.ceil_div(tiling.panels, fitting)
    return tiling._replace(fitting=plan.ceil_div(tiling.panels, slabs)), slabs


def conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pairs: PairMap,
    groups: int,
    inputs_first: bool,
) -> Tensor:
    """`weight` is [K, C / groups, taps], or [C, K / groups, taps] if `inputs_first`."""
    x, inputs = features.contiguous(), features.shape[1]
    outputs = weight.shape[1] * groups if inputs_first else weight.shape[0]
    bias = None if bias is None else bias.contiguous()
    if groups == inputs > 1:
        x = x if outputs == inputs else x.repeat_interleave(outputs // inputs, 1)
        return _per_channel(x, weight.reshape(outputs, pairs.taps).T, bias, pairs, routed=False)
    tiling, slabs = _tiling(x, outputs, groups, pairs)
    out, parts = _fresh(x, pairs.targets, outputs), _parts(pairs, inputs * outputs // groups)
    kernel.sparse_conv(TYPE_OF[x.dtype], tiling.tile).launch(
        slabs * parts,
        x=x,
        weight=weight,
        bias=bias,
        out=out,
        x_row=inputs,
        out_row=outputs,
        panel_count=tiling.panels,
        slab_panels=tiling.fitting,
        slab=tiling.fitting * tiling.panel_size,
        held=tiling.fitting * (pairs.block_rows + 1) * tiling.width,
        **_map(pairs, parts),
        **describe_weight((range(pairs.taps),), spec_of(weight), groups, inputs_first),
    )
    return out


def weight_gradient(grad: Tensor, features: Tensor, pairs: PairMap, groups: int) -> Tensor:
    """[K, C / groups, taps]."""
    x, grad, dtype = features.contiguous(), grad.contiguous(), TYPE_OF[features.dtype]
    inputs, outputs, wide = x.shape[1], grad.shape[1], memory.wide_dtype(x)
    if groups == inputs > 1:
        x = x if outputs == inputs else x.repeat_interleave(outputs // inputs, 1)
        parts = _parts(pairs, outputs * _ELEMENT_PRODUCTS, most_per_thread=4)
        sums = x.new_zeros((parts, pairs.taps, outputs), dtype=wide)
        channel_kernels.sparse_depthwise_gradient(dtype).launch(
            parts,
            x=x,
            grad=grad,
            sums=sums,
            channels=outputs,
            cursors=pairs.taps,
            **_map(pairs, parts),
        )
        return sums.sum(0).T.unsqueeze(1).to(x.dtype).contiguous()
    tiling, slabs = _tiling(x, outputs, groups, pairs)
    parts = plan.ceil_div(_parts(pairs, inputs * outputs // groups, most_per_thread=4), slabs)
    result = dense_spec((outputs, inputs // groups, pairs.taps), False, wide)
    sums = x.new_empty((parts, *result.shape), dtype=wide)
    tail = inputs // groups % tiling.tile.rows
    kernel.sparse_weight_gradient(dtype, tiling.tile, tail).launch(
        slabs * parts,
        x=x,
        grad=grad,
        grad_weight=sums,
        x_row=inputs,
        grad_row=outputs,
        weight_part=sums[0].numel(),
        panel_count=tiling.panels,
        slab_panels=tiling.fitting,
        slab=tiling.fitting * tiling.panel_size,
        held=pairs.block_rows * tiling.width,
        offsets=pairs.block_rows,
        **_map(pairs, parts),
        **describe_weight((range(pairs.taps),), result, groups, False),
    )
    return sums.sum(0).to(x.dtype)


def _per_channel(
    x: Tensor, factors: Tensor, bias: Tensor | None, pairs: PairMap, routed: bool
) -> Tensor:
    channels = x.shape[1]
    out, parts = _fresh(x, pairs.targets, channels), _parts(pairs, channels * _ELEMENT_PRODUCTS)
    channel_kernels.sparse_depthwise(TYPE_OF[x.dtype], routed).launch(
        parts,
        x=x.contiguous(),
        factors=factors.contiguous(),
        bias=bias,
        out=out,
        channels=channels,
        ends=pairs.block_rows,
        entries=2 * min(len(pairs.pairs), pairs.block_rows * pairs.taps),
        **_map(pairs, parts),
    )
    return out


def sum_pool(features: Tensor, pairs: PairMap) -> Tensor:
    ones = features.new_ones((pairs.taps, features.shape[1]))
    return _per_channel(features, ones, None, pairs, routed=False)


def max_pool(features: Tensor, pairs: PairMap) -> tuple[Tensor, Tensor]:
    """The maxima and their source rows; 0 and -1 for a target without sources."""
    x, channels = features.contiguous(), features.shape[1]
    out = _fresh(x, pairs.targets, channels)
    winners = _fresh(x, pairs.targets, channels, torch.int32)
    parts = _parts(pairs, channels * _ELEMENT_PRODUCTS)
    channel_kernels.sparse_max(TYPE_OF[x.dtype]).launch(
        parts, x=x, out=out, winners=winners, channels=channels, **_map(pairs, parts)
    )
    return out, winners


def max_pool_gradient(grad: Tensor, winners: Tensor, adjoint_pairs: PairMap) -> Tensor:
    return _per_channel(grad, winners, None, adjoint_pairs, routed=True)


def _launch_pruned(
    x: Tensor,
    out: Tensor,
    values: Tensor,
    entries: Tensor,
    pairs: PairMap,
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


def _scalar_products(entries: Tensor, pairs: PairMap) -> int:
    return 24 * plan.ceil_div(entries.shape[1], max(pairs.taps, 1))


def pruned_conv(
    features: Tensor,
    values: Tensor,
    entries: Tensor,
    out_channels: int,
    bias: Tensor | None,
    pairs: PairMap,
) -> Tensor:
    """`entries` [3, nnz] has each value's output channel, input channel and tap."""
    out = features.new_zeros((pairs.targets, out_channels), dtype=memory.wide_dtype(features))
    order, parts = entries[2].argsort(stable=True), _parts(pairs, _scalar_products(entries, pairs))
    _launch_pruned(features, out, values[order], entries[:, order], pairs, parts, for_values=False)
    return (out if bias is None else out.add_(bias)).to(features.dtype)


def pruned_gradient(grad: Tensor, features: Tensor, entries: Tensor, pairs: PairMap) -> Tensor:
    order = entries[2].argsort(stable=True)
    parts = _parts(pairs, _scalar_products(entries, pairs), most_per_thread=2)
    sums = features.new_zeros((parts, len(order)), dtype=memory.wide_dtype(features))
    _launch_pruned(
        features, grad.contiguous(), sums, entries[:, order], pairs, parts, for_values=True
    )
    return features.new_empty(len(order)).index_copy_(0, order, sums.sum(0).to(features.dtype))
