"""MobileNetV1 (Howard et al., 2017) and ConvNeXt-T (Liu et al., 2022), in plain PyTorch."""

from __future__ import annotations

from torch import Tensor, nn

from benchmarks.workloads.networks import CLASSES


def _normalised(conv: nn.Conv2d) -> list[nn.Module]:
    return [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True)]


def mobilenet_v1() -> nn.Sequential:
    layers, width = _normalised(nn.Conv2d(3, 32, 3, 2, 1, bias=False)), 32
    early = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)]
    for outputs, stride in [*early, *[(512, 1)] * 5, (1024, 2), (1024, 1)]:
        layers += _normalised(nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False))
        layers += _normalised(nn.Conv2d(width, outputs, 1, bias=False))
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        # The paper starts at 1e-6, which would hide a wrong branch from the check.
        self.scale = nn.Parameter(self.depthwise.weight.new_ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.scale * self.mlp(self.depthwise(x).movedim(1, -1))).movedim(-1, 1)


def convnext_t() -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), _ChannelNorm(96)]
    for width, depth in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [_ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [_ConvNeXtBlock(width) for _ in range(depth)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768), nn.Linear(768, CLASSES)
    return nn.Sequential(*layers, *head)
