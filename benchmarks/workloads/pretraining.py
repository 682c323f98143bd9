"""A training step of the masked-pretraining example, against its encoder on dense tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import Call, Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import FLOAT_BYTES, Layer, random
from examples.masked_pretraining import (
    STEM_STRIDE,
    VISIBLE_SHARE,
    Autoencoder,
    Block,
    Encoder,
    visible_patches,
)

# Applies a layer's weights to a dense map, given the visible cells of its output as [N, 1, H, W].
Apply = Callable[[nn.Module, Tensor, Tensor], Tensor]


def times_mask(layer: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return layer(x.movedim(1, -1)).movedim(-1, 1) * mask
    y = F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, groups=layer.groups)
    return y if layer.groups > 1 else y * mask  # a depthwise layer is followed by a linear one


def with_mask_argument(layer: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return sc.conv(x, layer.weight[:, :, None, None], layer.bias, mask=mask)
    settings = layer.stride, layer.padding, 1, layer.groups
    return sc.conv(x, layer.weight, layer.bias, *settings, mask=mask)


def encode_densely(encoder: Encoder, images: Tensor, visible: Tensor, apply: Apply) -> Tensor:
    def mask_of(side: int) -> Tensor:
        repeats = side // visible.shape[-1]
        return visible[:, None].repeat_interleave(repeats, 2).repeat_interleave(repeats, 3)

    def normalised(norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x.movedim(1, -1)).movedim(-1, 1)

    first_norm, *layers = encoder.layers
    mask = mask_of(images.shape[-1] // STEM_STRIDE)
    x = normalised(first_norm, encoder.stem(images)) * mask
    for layer in layers:
        if isinstance(layer, Block):
            y = normalised(layer.norm, apply(layer.depthwise, x, mask))
            y = F.gelu(apply(layer.widen, y, mask))
            gains = layer.response.gains((y * y).sum((2, 3)))
            y = y * gains[:, :, None, None] + layer.response.bias[:, None, None]
            x = x + apply(layer.narrow, y, mask)
        elif isinstance(layer, nn.LayerNorm):
            x = normalised(layer, x)
        else:
            mask = mask_of(x.shape[-1] // 2)
            x = apply(layer, x, mask)
    return x


@dataclass(frozen=True)
class MaskedPretraining(Workload):
    """Forward, loss, backward and an SGD update. Both sides have the same dense decoder."""

    peer: Apply
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    batch: int
    side: int = 224

    def draw(self, seed: int) -> Tensor:
        patches = self.side // STEM_STRIDE >> (len(self.widths) - 1)
        return visible_patches(self.batch, patches, torch.Generator().manual_seed(seed))

    def prepare(self, layout: Layout) -> Trial:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = place(Autoencoder(self.depths, self.widths))
        if layout is Layout.CHANNELS_LAST:
            model.to(memory_format=torch.channels_last)
        twin, images = (
            copy.deepcopy(model),
            random((self.batch, 3, self.side, self.side), layout, 0),
        )

        def dense_loss(images: Tensor, visible: Tensor) -> Tensor:
            encoded = encode_densely(twin.encoder, images, visible, self.peer)
            return twin.loss(encoded, images, visible)

        return Trial(_step(model, model, images), peer=_step(twin, dense_loss, images))

    def _block_layers(self) -> list[Layer]:
        """On whole images."""
        layers = []
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            size = (self.side // STEM_STRIDE >> stage,) * 2
            layers += depth * [
                Layer(width, width, size, kernel=7, groups=width, batch=self.batch),
                Layer(width, 4 * width, size, kernel=1, batch=self.batch),
                Layer(4 * width, width, size, kernel=1, batch=self.batch),
            ]
        return layers

    def work(self, drawn: Tensor) -> Work:
        """Of the blocks' linear layers alone."""
        linear = (layer for layer in self._block_layers() if layer.groups == 1)
        whole = sum((layer.work(backward=True) for layer in linear), Work())
        return Work(round(VISIBLE_SHARE * whole.flops), round(VISIBLE_SHARE * whole.traffic))

    @property
    def memory_allowance(self) -> int:
        """What a dense backward pass keeps: three maps after each layer, and the gradients."""
        shapes = (
            (layer.output_shape,) * 3 + (layer.weight_shape,) for layer in self._block_layers()
        )
        return FLOAT_BYTES * sum(torch.Size(shape).numel() for kept in shapes for shape in kept)

    @property
    def layer_count(self) -> int:
        return sum(self.depths) + len(self.widths)


def _step(model: Autoencoder, loss_of: Callable[[Tensor, Tensor], Tensor], images: Tensor) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(visible: Tensor) -> Outputs:
        optimizer.zero_grad()
        loss = loss_of(images, visible)
        loss.backward()
        optimizer.step()
        return loss.detach()[None], model.encoder.stem.weight.grad

    return step
