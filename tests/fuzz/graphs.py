"""Random models: each step applies one operation to some earlier values."""

import contextlib
import copy
import math
import operator

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import skimconv as sc

_MOST_ELEMENTS = 150_000
_WIDTHS = (1, 3, 7, 8, 16, 16, 16, 19, 32)
_ACTIVATIONS = (
    *(nn.ReLU(), nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2, inplace=True)),
    *(nn.Hardswish(), nn.Hardsigmoid(), nn.SiLU(inplace=True), nn.Sigmoid(), nn.Tanh(), nn.GELU()),
    *(nn.ELU(), nn.Mish(), nn.Softplus()),
)


class Step(nn.Module):
    """`function(*values, *layers)`, where the values are those numbered in `sources`."""

    def __init__(self, name, sources, function, *layers):
        super().__init__()
        self.name, self.sources, self.function = name, sources, function
        self.layers = nn.ModuleList(layers)

    def forward(self, values):
        return self.function(*(values[each] for each in self.sources), *self.layers)

    @property
    def may_copy(self):
        """Or give a view, by the layout."""
        return self.name in ("contiguous", "reshaped")

    def __str__(self):
        return f"{self.name}{self.sources} {' '.join(map(str, self.layers))}".strip()


class Graph(nn.Module):
    def __init__(self, steps, outputs):
        super().__init__()
        self.steps, self.outputs = nn.ModuleList(steps), outputs

    def values(self, x):
        values = [x]
        for step in self.steps:
            values.append(step(values))
        return values

    def forward(self, x):
        values = self.values(x)
        return [values[each] for each in self.outputs]


def _layer(layer):
    return lambda x, layer: layer(x), layer


def _of_rank(name, x):
    return getattr(nn, f"{name}{x.ndim - 2}d")


def _each_axis(draw, x, choices):
    return tuple(draw.choice(choices) for _ in x.shape[2:])


def _finished(draw, conv):
    """With weights that keep the values' size, and at times pruned, or swapped for our layer."""
    nn.init.normal_(conv.weight, std=1 / math.sqrt(conv.weight[0].numel()))
    if draw.chance(0.2):
        prune.l1_unstructured(conv, "weight", draw.choice([0.5, 0.9]))
        if draw.chance(0.3):
            conv = sc.convert(conv)
    return _layer(conv)


# Operations on one value. Each returns a function and its layers.


def square_conv(draw, x):
    """Of the kind that Winograd's kernel takes."""
    padding, width = draw.choice([1, 1, 1, 0, 2]), draw.choice([x.shape[1], 16, 19, 32])
    kind = _of_rank(draw.choice(["Conv"] * 7 + ["ConvTranspose"]), x)
    return _finished(draw, kind(x.shape[1], width, 3, padding=padding, bias=draw.chance(0.5)))


def pointwise_conv(draw, x):
    return _finished(draw, _of_rank("Conv", x)(x.shape[1], draw.choice(_WIDTHS), 1))


def any_conv(draw, x):
    groups = draw.choice([1, 1, 2, 4, x.shape[1]])
    sizes = x.shape[1], groups * draw.choice([1, 2, 3] if groups > 4 else [1, 4, 7, 16])
    options = {
        "kernel_size": _each_axis(draw, x, [1, 2, 3, 3, 5]),
        "stride": _each_axis(draw, x, [1, 1, 2, 3]),
        "dilation": _each_axis(draw, x, [1, 1, 1, 2]),
        "padding": _each_axis(draw, x, [0, 1, 2]),
        "groups": groups,
    }
    if draw.chance(0.3):
        return _finished(draw, _of_rank("ConvTranspose", x)(*sizes, **options))
    mode = draw.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
    return _finished(draw, _of_rank("Conv", x)(*sizes, padding_mode=mode, **options))


def depthwise(draw, x):
    width, size, stride = x.shape[1], draw.choice([3, 3, 5, 7]), draw.choice([1, 1, 2])
    return _finished(draw, _of_rank("Conv", x)(width, width, size, stride, size // 2, groups=width))


def batch_norm(draw, x):
    norm = _of_rank("BatchNorm", x)(x.shape[1])
    for each in norm.running_mean, norm.bias:
        each.normal_(0, 0.3)
    for each in norm.running_var, norm.weight:
        each.uniform_(0.5, 1.5)
    return _layer(norm)


def activation(draw, x):
    return _layer(copy.copy(draw.choice([*_ACTIVATIONS, nn.PReLU(x.shape[1])])))


def arithmetic(draw, x):
    operation = draw.choice([operator.add, operator.sub, operator.mul, operator.truediv])
    if draw.chance(0.5):
        number = draw.choice([2, 3, 0.3, -1.5])
        return (lambda x: operation(x, number),)
    holder = nn.Module()
    holder.register_buffer("numbers", 0.5 + torch.rand(x.shape[1], *[1] * (x.ndim - 2)))
    return lambda x, holder: operation(x, holder.numbers), holder


def pool(draw, x):
    size = draw.choice([2, 3])
    options = {"stride": draw.choice([1, 2, 3]), "padding": draw.choice([0, 1])}
    kind = _of_rank(draw.choice(["MaxPool", "AvgPool"]), x)
    return _layer(kind(size, ceil_mode=draw.chance(0.3), **options))


def interpolate(draw, x):
    linear = ["linear", "bilinear", "trilinear"][x.ndim - 3]
    mode = draw.choice(["nearest", "nearest-exact", linear, linear, "bicubic", "area"])
    options = {"scale_factor": _each_axis(draw, x, [2, 2, 1.5, 1, 0.5, 0.7])}
    if draw.chance(0.3):
        options = {"size": [draw.randint(1, 2 * size) for size in x.shape[2:]]}
    if "linear" in mode or "cubic" in mode:
        options["align_corners"] = draw.chance(0.4)
    return _layer(nn.Upsample(mode=mode, **options))


def pad(draw, x):
    amounts = [draw.choice([0, 1, 1, 2, 3, -1]) for _ in range(2 * x.ndim - 4)]
    mode = draw.choice(["constant", "constant", "reflect", "replicate", "circular"])
    value = draw.choice([None, 0.5]) if mode == "constant" else None
    draw.note(**{f"pad {len(draw.notes)}": (amounts, mode, value)})
    return (lambda x: F.pad(x, amounts, mode, value),)


def crop(draw, x):
    parts = [slice(None), slice(1, None), slice(2, -1), slice(None, None, 2)]
    index = slice(None), *(draw.choice(parts) for _ in x.shape[1:])
    return (lambda x: x[index],)


def shuffle(draw, x):
    # At other ranks eager PyTorch refuses some of the layouts that a model is called with.
    of_pixels = [nn.PixelShuffle, nn.PixelUnshuffle] if x.ndim == 4 else []
    return _layer(draw.choice([nn.ChannelShuffle, *of_pixels])(2))


def over_channels(draw, x):
    functions = [
        lambda x: x.softmax(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x * x.amax(1, keepdim=True).sigmoid(),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x: F.glu(x, 1),
    ]
    return (draw.choice(functions),)


def channels_last_block(draw, x):
    layers = nn.Sequential(nn.Linear(x.shape[1], 16), nn.LayerNorm(16), nn.GELU())
    return lambda x, layers: layers(x.movedim(1, -1)).movedim(-1, 1), layers


def over_space(draw, x):
    axes = tuple(range(2, x.ndim))
    functions = [
        lambda x: x * x.mean(axes, keepdim=True).sigmoid(),
        lambda x: F.group_norm(x, 1),
        lambda x: x.flip(-1),
        lambda x: x.transpose(2, -1),
    ]
    return (draw.choice(functions),)


def same_values(draw, x):
    functions = [
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: F.dropout(x, 0.0),
        lambda x: x.to(x.dtype),
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: x.clone(),
        lambda x: x * 1,
    ]
    return (draw.choice(functions),)


def contiguous(draw, x):
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    functions = [lambda x: x.contiguous(memory_format=layout), lambda x: x.to(memory_format=layout)]
    return (draw.choice(functions),)


def reshaped(draw, x):
    first = draw.choice([1, 2])
    return (lambda x: x.flatten(first).reshape(x.shape),)


def written(draw, x):
    def assigned(x):
        x[..., 1:3] = 0.25
        return x

    return (draw.choice([assigned, lambda x: x.mul_(-0.5), lambda x: x.clamp_(max=0.3)]),)


# Operations on two values of one spatial shape.


def residual(draw, x, y):
    return (draw.choice([operator.add, operator.add, operator.iadd, operator.sub, operator.mul]),)


def concatenated(draw, x, y):
    return (lambda x, y: torch.cat([x, y], 1),)


# With how often each is drawn.
_UNARY = {square_conv: 22, pointwise_conv: 5, any_conv: 7, depthwise: 4, batch_norm: 6}
_UNARY |= {activation: 9, arithmetic: 3, pool: 4, interpolate: 5, pad: 4, crop: 2, shuffle: 2}
_UNARY |= {over_channels: 2, channels_last_block: 1, over_space: 1, same_values: 2}
_UNARY |= {contiguous: 2, reshaped: 1, written: 3}
_BINARY = {residual: 14, concatenated: 5}


def _step(draw, values, previous):
    kind = draw.weighted(_UNARY | _BINARY)
    if previous in (contiguous.__name__, reshaped.__name__, same_values.__name__) and draw.chance(
        0.5
    ):
        kind = written
    sources = [len(values) - 1 if draw.chance(0.8) else draw.randrange(len(values))]
    if kind in _BINARY:
        first, shape = 1 if kind is residual else 2, values[sources[0]].shape
        alike = [n for n, each in enumerate(values) if each.shape[first:] == shape[first:]]
        sources.append(draw.choice([n for n in alike if n != sources[0]] or alike))
        draw.shuffle(sources)
    return Step(kind.__name__, sources, *kind(draw, *(values[each] for each in sources)))


def random_graph(draw, x):
    """A model for `x` that leaves it unchanged. Steps are drawn until PyTorch accepts one."""
    steps = [Step("copy", [0], torch.clone)] if draw.chance(0.1) else []
    values, count = Graph(steps, []).values(x), draw.randint(2, 10)
    while len(steps) < count:
        trial = x.clone()
        with contextlib.suppress(RuntimeError, ValueError, AssertionError, IndexError):
            step = _step(draw, values, steps[-1].name if steps else "").to(x.dtype).eval()
            found = Graph([*steps, step], []).values(trial)
            shares_input = found[-1].untyped_storage() is trial.untyped_storage()
            is_sound = not (step.may_copy and 0 in step.sources)  # or a write could reach the input
            if is_sound and not shares_input and 0 < found[-1].numel() <= _MOST_ELEMENTS:
                steps, values = [*steps, step], found
    others = draw.sample(range(len(steps)), draw.choice([0, 1, 1, 2]))
    graph = Graph(steps, [len(steps), *others]).eval().requires_grad_(False)
    draw.note(steps=[f"{n}: {step}" for n, step in enumerate(steps, 1)], outputs=graph.outputs)
    return graph
