"""Two trained face detectors, for RGB from 0 to 1. Random weights say nothing about error.

The weights are those of Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB and of MTCNN's P-Net in
timesler/facenet-pytorch, both under the MIT licence.
"""

from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.workloads.masks import data_file

_WIDTHS = 32, 32, 32, 64, 64, 64, 64, 128, 128, 128, 256, 256
_STRIDED = 1, 3, 7, 10


def _unit(inputs: int, outputs: int, kernel: int, stride: int, groups: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]


class UltraFace(nn.Sequential):
    """The backbone: its output is features."""

    file = "models/ultraface_backbone.safetensors"

    def __init__(self) -> None:
        super().__init__(nn.Sequential(*_unit(3, 16, 3, 2, 1)))
        for number, (inputs, outputs) in enumerate(zip((16, *_WIDTHS), _WIDTHS, strict=False)):
            depthwise = _unit(inputs, inputs, 3, 2 if number in _STRIDED else 1, inputs)
            self.append(nn.Sequential(*depthwise, *_unit(inputs, outputs, 1, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x * 255 - 127) / 128)


class PNet(nn.Module):
    """Gives the probability of a face, and its box."""

    file = "models/pnet.safetensors"

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.prelu1 = nn.Conv2d(3, 10, 3), nn.PReLU(10)
        self.pool1 = nn.MaxPool2d(2, ceil_mode=True)
        self.conv2, self.prelu2 = nn.Conv2d(10, 16, 3), nn.PReLU(16)
        self.conv3, self.prelu3 = nn.Conv2d(16, 32, 3), nn.PReLU(32)
        self.conv4_1, self.conv4_2 = nn.Conv2d(32, 2, 1), nn.Conv2d(32, 4, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.pool1(self.prelu1(self.conv1((x * 255 - 127.5) / 128)))
        x = self.prelu3(self.conv3(self.prelu2(self.conv2(x))))
        return self.conv4_1(x).softmax(1), self.conv4_2(x)


DETECTORS = UltraFace, PNet


def trained(kind: type[UltraFace | PNet]) -> nn.Module:
    model = kind()
    model.load_state_dict(load_file(data_file(kind.file)))
    return model.eval().requires_grad_(False)
