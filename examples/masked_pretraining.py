"""Pretrain a ConvNeXt-V2 encoder to fill in the patches of an image that it never computes.

The encoder holds only the visible patches, as a `SparseTensor`, so every layer skips the hidden
ones. The images here are random waves: put your own in place of `waves`. Run it with
`python examples/masked_pretraining.py`.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import skimconv as sc

STEM_STRIDE, VISIBLE_SHARE = 4, 0.4


class ResponseNorm(nn.Module):
    """Strengthens the channels that respond most over a sample's sites."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def gains(self, squares: Tensor) -> Tensor:
        """For each sample and channel, from the sums of their squares."""
        lengths = (squares + 1e-12).sqrt()  # the root of 0 has no gradient
        return 1 + self.weight * lengths / (lengths.mean(1, keepdim=True) + 1e-6)

    def forward(self, x: sc.SparseTensor) -> sc.SparseTensor:
        return x * x.broadcast(self.gains(sc.global_pool(x * x, "sum"))) + self.bias


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = sc.nn.SubmanifoldConv2d(width, width, 7, groups=width)
        self.norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, 4 * width)
        self.response = ResponseNorm(4 * width)
        self.narrow = nn.Linear(4 * width, width)

    def forward(self, x: sc.SparseTensor) -> sc.SparseTensor:
        y = F.gelu(self.widen(self.norm(self.depthwise(x))))
        return x + self.narrow(self.response(y))


class Encoder(nn.Module):
    def __init__(self, depths: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, widths[0], STEM_STRIDE, STEM_STRIDE)
        self.layers = nn.Sequential(nn.LayerNorm(widths[0]))
        for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
            if stage:
                self.layers.append(nn.LayerNorm(widths[stage - 1]))
                self.layers.append(sc.nn.Conv2d(widths[stage - 1], width, 2, stride=2))
            self.layers.extend(Block(width) for _ in range(depth))

    def forward(self, images: Tensor, visible: Tensor) -> sc.SparseTensor:
        # No window of the stem crosses a patch's edge, so it may see the whole image.
        return self.layers(sc.SparseTensor.from_patches(self.stem(images), visible))


class Autoencoder(nn.Module):
    """A patch is one cell of the last stage: 32 pixels wide with four stages."""

    def __init__(self, depths: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.patch, width = STEM_STRIDE * 2 ** (len(widths) - 1), widths[-1]
        self.encoder = Encoder(depths, widths)
        self.mask_token = nn.Parameter(torch.zeros(width, 1, 1))
        self.decoder = nn.Sequential(
            sc.nn.Conv2d(width, width, 7, padding=3, groups=width),
            nn.Conv2d(width, width, 1),
            nn.GELU(),
            nn.Conv2d(width, 3 * self.patch**2, 1),
            nn.PixelShuffle(self.patch),
        )

    def forward(self, images: Tensor, visible: Tensor) -> Tensor:
        return self.loss(self.encoder(images, visible).to_dense(), images, visible)

    def loss(self, encoded: Tensor, images: Tensor, visible: Tensor) -> Tensor:
        """The mean squared error over the hidden patches."""
        guess = self.decoder(torch.where(visible[:, None], encoded, self.mask_token))
        return F.avg_pool2d((guess - images).square().mean(1), self.patch)[~visible].mean()


def visible_patches(count: int, side: int, generator: torch.Generator | None = None) -> Tensor:
    """Booleans [count, side, side], with equally many set in each image."""
    ranks = torch.rand(count, side * side, generator=generator).argsort(1)
    return (ranks < round(VISIBLE_SHARE * side * side)).view(count, side, side)


def waves(count: int, size: int) -> Tensor:
    """Images of variance 1, each a long wave of random direction with a phase for each colour."""
    pixels = torch.cartesian_prod(*[torch.linspace(-1, 1, size)] * 2)
    angles = torch.randn(count, 1, 2) @ pixels.T + 2 * math.pi * torch.rand(count, 3, 1)
    return math.sqrt(2) * angles.sin().view(count, 3, size, size)


def train(steps: int = 300, size: int = 64) -> list[float]:
    """The loss of each step. Guessing without the visible patches would leave it at 1."""
    torch.manual_seed(0)
    model, losses = Autoencoder(depths=(1, 1, 1), widths=(16, 32, 64)), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    for step in range(steps):
        loss = model(waves(16, size), visible_patches(16, size // model.patch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:3}  loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    train()
