"""Operations on sparse input in plain PyTorch: gather the rows of each tap, multiply, add.

A tap never meets a target twice, so its sums are repeatable.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from skimconv.backends.torch.reach import FEW_TAPS, reached_by_axis
from skimconv.core import private
from skimconv.core.memory import wide_dtype
from skimconv.core.neighbours import NeighbourMap
from skimconv.geometry import Axis, Geometry
from skimconv.operands.sites import Sites, unravel

# Bounds the temporaries: candidates for neighbours, and products of pruned weights.
_CHUNK_ELEMENTS = 1 << 22


def _across(axis: Axis, at: Tensor, tap: Tensor, outward: bool) -> tuple[Tensor, Tensor]:
    """Where `tap` leads from `at`, and whether that is a cell of the `axis.output` there.

    `outward` goes from a window's position to the cell under its tap; otherwise the other way.
    """
    shift = tap * axis.dilation - axis.before
    if outward:
        other = at * axis.stride + shift
        return other, (other >= 0) & (other < axis.output)
    start = at - shift
    other = start.div(axis.stride, rounding_mode="floor")
    return other, (other >= 0) & (other < axis.output) & (other * axis.stride == start)


def reached_by_tap(source: Sites, geometry: Geometry) -> Tensor:
    # A window is a box, so the sites grow along one axis at a time. Those that shrink go first,
    # which keeps each grid on the way within 64 bits.
    keys, shape = source.keys, list(source.spatial_shape)
    for number, axis in sorted(enumerate(geometry.axes), key=lambda a: a[1].output > a[1].input):
        inner = math.prod(shape[number + 1 :])
        outer, at, rest = unravel(keys[:, None], (0, axis.input, inner))
        found = []
        for taps in _chunks(torch.arange(axis.kernel, device=keys.device), len(keys)):
            other, exists = _across(axis, at, taps, geometry.transposed)
            found.append(((outer * axis.output + other) * inner + rest)[exists].unique())
        keys = found[0] if len(found) == 1 else torch.cat(found).unique()
        shape[number] = axis.output
    return keys


class TorchNeighbours(NeighbourMap):
    def __init__(
        self, source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None
    ) -> None:
        super().__init__(source, target, geometry, taps)
        device = target.keys.device
        taps = torch.arange(geometry.taps, device=device) if taps is None else taps.to(device)
        kernel, (batch, *columns) = [axis.kernel for axis in geometry.axes], target.coords.T
        pairs, counts = [], [taps.new_zeros(1)]
        for some in _chunks(taps, len(target)):
            keys, inside = batch, batch >= 0
            offsets = unravel(some[:, None], kernel)
            for axis, at, tap in zip(geometry.axes, columns, offsets, strict=True):
                other, exists = _across(axis.swapped(), at, tap, not geometry.transposed)
                keys, inside = keys * axis.input + other, inside & exists
            tap, targets = inside.nonzero(as_tuple=True)
            sources = source.rows_of(keys[tap, targets])
            active = sources >= 0
            pairs.append(torch.stack([sources[active], targets[active]]).int())
            counts.append(tap[active].bincount(minlength=len(some)))
        self._pairs, self._starts = torch.cat(pairs, 1), torch.cat(counts).cumsum(0)

    @staticmethod
    def reached_keys(source: Sites, geometry: Geometry) -> Tensor:
        find = reached_by_axis if geometry.taps > FEW_TAPS else reached_by_tap
        return find(source, geometry)

    @property
    def pair_count(self) -> int:
        return self._pairs.shape[1]

    def each_tap(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each tap that has pairs, with their source rows and their target rows."""
        rows = self._pairs.long()
        for tap, (start, stop) in enumerate(itertools.pairwise(private.listed(self._starts))):
            if start < stop:
                yield tap, rows[0, start:stop], rows[1, start:stop]

    def conv(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: int,
        inputs_first: bool,
    ) -> Tensor:
        x, grouped = _widened(features), _widened(weight).unflatten(0, (groups, -1))
        # For each tap and group, inputs by outputs.
        matrices = grouped.permute((3, 0, 1, 2) if inputs_first else (3, 0, 2, 1)).contiguous()
        total = x.new_zeros(self.targets, groups * matrices.shape[3])
        for tap, sources, targets in self.each_tap():
            rows = x.index_select(0, sources)
            if matrices.shape[2] == 1:
                products = rows[:, :, None] * matrices[tap, :, 0]
            else:
                products = (_by_group(rows, groups) @ matrices[tap]).transpose(0, 1)
            total.index_add_(0, targets, products.flatten(1))
        return _finished(total, bias, features.dtype)

    def weight_gradient(self, grad: Tensor, features: Tensor, groups: int) -> Tensor:
        x, grad = _widened(features), _widened(grad)
        total = x.new_zeros(grad.shape[1], x.shape[1] // groups, self.taps)
        for tap, sources, targets in self.each_tap():
            outputs, inputs = grad.index_select(0, targets), x.index_select(0, sources)
            if x.shape[1] == groups:
                part = (outputs.unflatten(1, (groups, -1)) * inputs[:, :, None]).sum(0)[:, :, None]
            else:
                part = _by_group(outputs, groups).mT @ _by_group(inputs, groups)
            total[:, :, tap] += part.flatten(0, 1)
        return total.to(features.dtype)

    def pruned_conv(
        self,
        features: Tensor,
        values: Tensor,
        entries: Tensor,
        out_channels: int,
        bias: Tensor | None,
    ) -> Tensor:
        x = _widened(features)
        total = x.new_zeros(self.targets, out_channels)
        for some, sources, targets in self._each_part(entries):
            products = x.T[entries[1, some, None], sources] * values[some, None]
            part = products.new_zeros(out_channels, len(sources))
            total.index_add_(0, targets, part.index_add_(0, entries[0, some], products).T)
        return _finished(total, bias, features.dtype)

    def pruned_gradient(self, grad: Tensor, features: Tensor, entries: Tensor) -> Tensor:
        x, grad = _widened(features), _widened(grad)
        total = x.new_zeros(entries.shape[1])
        for some, sources, targets in self._each_part(entries):
            outputs, inputs = entries[:2, some, None]
            total.index_add_(0, some, (grad.T[outputs, targets] * x.T[inputs, sources]).sum(1))
        return total.to(features.dtype)

    def sum_pool(self, features: Tensor) -> Tensor:
        x = _widened(features)
        total = x.new_zeros(self.targets, x.shape[1])
        for _, sources, targets in self.each_tap():
            total.index_add_(0, targets, x.index_select(0, sources))
        return total.to(features.dtype)

    def max_pool(self, features: Tensor) -> tuple[Tensor, Tensor]:
        best = features.new_zeros(self.targets, features.shape[1])
        winners = torch.full_like(best, -1, dtype=torch.int32)
        for _, sources, targets in self.each_tap():
            new, old, holders = features[sources], best[targets], winners[targets]
            wins = (holders < 0) | (new > old) | (new.isnan() & ~old.isnan())
            best[targets] = torch.where(wins, new, old)
            winners[targets] = torch.where(wins, sources[:, None].int(), holders)
        return best, winners

    def max_pool_gradient(self, grad: Tensor, winners: Tensor) -> Tensor:
        wide = _widened(grad)
        total = wide.new_zeros(self.targets, grad.shape[1])
        for _, outputs, inputs in self.each_tap():
            won = winners[outputs] == inputs[:, None]
            total.index_add_(0, inputs, torch.where(won, wide[outputs], 0))
        return total.to(grad.dtype)

    def _each_part(self, entries: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The numbers of some entries of one tap, with that tap's source rows and target rows."""
        by_tap = (
            entries[2]
            .argsort(stable=True)
            .split(private.listed(entries[2].bincount(None, self.taps)))
        )
        for tap, sources, targets in self.each_tap():
            for some in _chunks(by_tap[tap], len(sources)):
                yield some, sources, targets


def _chunks(items: Tensor, elements_each: int) -> tuple[Tensor, ...]:
    return torch.split(items, max(_CHUNK_ELEMENTS // max(elements_each, 1), 1))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """[n, C] as [groups, n, C / groups]."""
    return torch.unflatten(rows, 1, (groups, -1)).transpose(0, 1)


def _finished(total: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (total if bias is None else total + bias).to(dtype)
