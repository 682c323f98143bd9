"""Block copies alone, and around a dense layer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import FLOAT_BYTES, Layer, random
from benchmarks.workloads.masks import Masks
from skimconv.compat import sbnet


@dataclass(frozen=True)
class Corner:
    """A rectangle with the map's proportions, in a corner that depends on the seed."""

    density: float

    def draw(self, size: tuple[int, ...], seed: int) -> Tensor:
        mask = torch.zeros(size, dtype=torch.bool)
        mask[tuple(slice(math.ceil(math.sqrt(self.density) * length)) for length in size)] = True
        return mask.flip([axis for axis in (0, 1) if seed >> (axis + 1) & 1])


@dataclass(frozen=True)
class _OnBlocks(Workload):
    layer: Layer  # 2-D, of stride 1 and batch 1
    masks: Masks
    block: int  # with its halo

    @property
    def tile(self) -> int:
        return self.block - 2 * self.layer.padding

    def blocks(self, mask: Tensor) -> sc.Blocks:
        return sc.Blocks(mask, self.tile, self.layer.padding)

    def active_tiles(self, mask: Tensor, halo: int = 0) -> Tensor:
        """Booleans [H, W], set in each tile that has a set pixel within `halo` of it."""
        grown = F.max_pool2d(mask[None].float(), 2 * halo + 1, 1, halo)
        tiles = F.max_pool2d(grown, self.tile, ceil_mode=True)[0].bool()
        pixels = tiles.repeat_interleave(self.tile, 0).repeat_interleave(self.tile, 1)
        return pixels[: mask.shape[0], : mask.shape[1]]

    @property
    def memory_allowance(self) -> int:
        """The gathered stack and the layer's result, with every tile active."""
        tiles = math.prod(math.ceil(length / self.tile) for length in self.layer.size)
        channels = self.layer.in_channels + self.layer.out_channels
        return FLOAT_BYTES * tiles * channels * self.block**2


@dataclass(frozen=True)
class BlockLayer(_OnBlocks):
    """Find the blocks, gather, convolve, and scatter in place; against the dense layer."""

    through_sbnet: bool = False

    def draw(self, seed: int) -> Tensor:
        return self.masks.draw(self.layer.size, seed)

    def prepare(self, layout: Layout) -> Trial:
        x, weight, bias = self.layer.operands(layout)
        out, padding = random(self.layer.output_shape, layout, seed=3), self.layer.padding
        x_nhwc, out_nhwc = x.movedim(1, -1), out.movedim(1, -1)
        bsize, ksize = [1, self.block, self.block, 1], weight.permute(2, 3, 1, 0).shape
        params = sbnet.calc_block_params(x_nhwc.shape, bsize, ksize, [1] * 4, "SAME")

        def native(mask: Tensor) -> Outputs:
            blocks = self.blocks(mask)
            return (blocks.scatter(sc.conv(blocks.gather(x), weight, bias), out, inplace=True),)

        def compatible(mask: Tensor) -> Outputs:
            boxes = params.bsize, params.bstrides, params.boffset
            tiles = params.bsize_out, params.bsize_out, (0, 0)
            rows, count = sbnet.reduce_mask(mask[None], params.bcount, *boxes, tol=0.5)
            stack = sbnet.sparse_gather(x_nhwc, count, rows, *boxes, transpose=True)
            stack = sc.conv(stack, weight, bias)
            sbnet.sparse_scatter_var(stack, count, rows, out_nhwc, *tiles, False, transpose=True)
            return (out,)

        def peer(_: Tensor) -> Outputs:
            return (F.conv2d(x, weight, bias, padding=padding),)

        def expected(mask: Tensor) -> Outputs:
            active = self.active_tiles(mask, padding if self.through_sbnet else 0)
            return (torch.where(active, peer(mask)[0], out),)

        ours = compatible if self.through_sbnet else native
        return Trial(ours, peer, expected, writes_in_place=True)

    def work(self, drawn: Tensor) -> Work:
        layer, pixels = self.layer, int(self.active_tiles(drawn).sum())
        traffic = FLOAT_BYTES * pixels * (layer.in_channels + layer.out_channels)
        return Work(pixels * layer.kernel**2 * layer.flops_per_pair, traffic + drawn.nbytes)


@dataclass(frozen=True)
class BlockCopy(_OnBlocks):
    """One gather, or one scatter in place, of blocks already found; against PyTorch's indexing.

    Tiles divide the map, and every mask has as many. The peer's input is padded beforehand.
    """

    scatters: bool = False

    def draw(self, seed: int) -> sc.Blocks:
        """`place` does not look inside blocks, so they are found on the device."""
        return self.blocks(place(self.masks.draw(self.layer.size, seed)))

    def prepare(self, layout: Layout) -> Trial:
        x = random(self.layer.input_shape, layout, seed=0)

        def windows(of: Tensor, side: int) -> Tensor:
            return of.unfold(2, side, self.tile).unfold(3, side, self.tile).movedim(1, 3)

        if not self.scatters:
            boxes = windows(F.pad(x, [self.layer.padding] * 4), self.block)
            return Trial(
                ours=lambda blocks: (blocks.gather(x),),
                peer=lambda blocks: (boxes[blocks.indices.unbind(1)],),
            )
        shape = (len(self.draw(0)), self.layer.in_channels, self.tile, self.tile)
        stack, twin = random(shape, layout, seed=1), x.clone()

        def peer(blocks: sc.Blocks) -> Outputs:
            windows(twin, self.tile)[blocks.indices.unbind(1)] = stack
            return (twin,)

        return Trial(
            lambda blocks: (blocks.scatter(stack, x, inplace=True),), peer, writes_in_place=True
        )

    def work(self, drawn: sc.Blocks) -> Work:
        side = self.tile if self.scatters else self.block
        return Work(traffic=2 * FLOAT_BYTES * len(drawn) * self.layer.in_channels * side**2)
