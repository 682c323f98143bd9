"""Models for the tests of `optimize`, `Masked` and `Stream`, and how results are compared."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune


def assert_same(actual, expected, tolerance=1e-4):
    """Relative to the largest expected value, since random weights give any scale."""
    scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    assert scale > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def ready(model):
    """In evaluation mode, with batch norms that do something."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(0, 0.1)
    return model.eval().requires_grad_(False)


class Lambda(nn.Module):
    """`function(*inputs, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def encoder(layers=3, channels=16):
    convs = [nn.Conv2d(channels if n else 3, channels, 3, padding=1) for n in range(layers)]
    return ready(nn.Sequential(*(part for conv in convs for part in (conv, nn.LeakyReLU(0.1)))))


def _block(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([_block(3, 16), _block(16, 16), _block(16, 32)])
        self.transposed = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.up = nn.ModuleList([_block(32, 16), _block(32, 16)])
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.max_pool2d(fine, 2))
        y = self.transposed(self.down[2](F.max_pool2d(middle, 2)))
        y = F.interpolate(self.up[0](torch.cat([y, middle], 1)), scale_factor=2, mode="bilinear")
        return self.head(self.up[1](torch.cat([y, fine], 1)))


def pruned(layer, amount=0.9):
    return prune.l1_unstructured(layer, "weight", amount)


WIDTH = 16


def _conv(*arguments, **named):
    return nn.Conv2d(WIDTH, WIDTH, *arguments, **named)


def _moved(x, norm, linear):
    return F.gelu(linear(norm(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


def _added_in_place(x, conv):
    y = conv(x)
    y += x
    return y.relu_()


def _swapped_halves(x):
    first, second = x.chunk(2, 1)
    return torch.cat([second * first.sigmoid(), first], 1)


# Each keeps the number of channels.
PARTS = {
    "conv": lambda: _conv(3, padding=1),
    "strided": lambda: _conv((3, 2), stride=(2, 1), padding=(2, 0)),
    "dilated": lambda: _conv(3, dilation=(2, 3), padding="same"),
    "grouped": lambda: _conv(3, groups=4, padding=1),
    "reflected": lambda: _conv(3, dilation=2, padding=2, padding_mode="reflect"),
    "circular": lambda: _conv(3, padding=1, padding_mode="circular"),
    "depthwise": lambda: nn.Sequential(_conv(3, groups=WIDTH, padding=1), nn.BatchNorm2d(WIDTH)),
    "pruned": lambda: pruned(_conv(3, padding=1)),
    "transposed": lambda: nn.Sequential(
        nn.ConvTranspose2d(WIDTH, WIDTH, 3, (2, 1), 1, (1, 0), groups=2), nn.BatchNorm2d(WIDTH)
    ),
    "padded": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), _conv(3, padding=1)),
    "replicated": lambda: nn.ReplicationPad2d((2, 0, 1, 3)),
    "filled": lambda: nn.ConstantPad2d((-1, 2, 1, 0), 0.5),
    "residual": lambda: Lambda(_added_in_place, _conv(3, padding=1)),
    "norm": lambda: nn.Sequential(nn.BatchNorm2d(WIDTH), nn.PReLU(WIDTH)),
    "arithmetic": lambda: Lambda(lambda x: (1 - x * 2 - 0.3) / 3),
    "max": lambda: nn.MaxPool2d(3, (1, 2), 1, ceil_mode=True),
    "average": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "nearest": lambda: nn.Upsample(scale_factor=1.3),
    "bilinear": lambda: nn.Upsample(scale_factor=(1.5, 0.8), mode="bilinear"),
    "corners": lambda: nn.Upsample(size=(37, 45), mode="bicubic", align_corners=True),
    "shuffled": lambda: nn.Sequential(nn.PixelShuffle(2), nn.Conv2d(WIDTH // 4, WIDTH, 2, 2)),
    "cropped": lambda: Lambda(lambda x: x[:, :, 1:, 2:-1]),
    "moved": lambda: Lambda(_moved, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)),
    "halves": lambda: Lambda(_swapped_halves),
    "normalised": lambda: Lambda(lambda x: x - x.mean(1, keepdim=True) + x.softmax(1)),
    "global": lambda: Lambda(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "unknown": lambda: Lambda(lambda x: x.flip(3).transpose(2, 3)),
}


def random_graph(seed, graphs=9):
    """Between them, `graphs` consecutive seeds use every part twice."""
    names = [*PARTS, *PARTS]
    random.Random(seed // graphs).shuffle(names)
    torch.manual_seed(seed)
    parts = [PARTS[name]() for name in names[seed % graphs :: graphs]]
    return ready(nn.Sequential(nn.Conv2d(3, WIDTH, 1), *parts))


def patches(*shape, count=2, size=3):
    """A mask with a corner pixel and a few boxes, different in each sample."""
    mask = torch.zeros(shape, dtype=torch.bool)
    for number, sample in enumerate(mask):
        sample[(-number,) * sample.ndim] = True
        for _ in range(count):
            starts = [int(torch.randint(extent, ())) for extent in sample.shape]
            sample[tuple(slice(start, start + size) for start in starts)] = True
    return mask
