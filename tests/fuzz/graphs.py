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
from skimconv.nn.copying import independent_copy
from support.tensors import LAYOUTS

_MOST_ELEMENTS = 150_000
_REFUSALS = RuntimeError, ValueError, AssertionError, IndexError  # of PyTorch's layers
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
        return self.name in ("contiguous", "reshaped", "regrouped")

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


def _one_of(draw, *functions):
    """Noted by its line, since it has no name."""
    function = draw.choice(functions)
    draw.note(**{f"line {len(draw.notes)}": function.__code__.co_firstlineno})
    return (function,)


def _with_random_affine(norm):
    for each in norm.parameters():
        each.uniform_(0.5, 1.5)
    return norm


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


def separable(draw, x):
    """An inverted residual's layers, or the last two of them."""
    conv, width = _of_rank("Conv", x), x.shape[1] * draw.choice([1, 1, 2, 4])
    size, stride, gap = draw.choice([3, 3, 5, 7]), draw.choice([1, 1, 2]), draw.choice([1, 1, 1, 2])
    convs = [conv(x.shape[1], width, 1)] if width > x.shape[1] or draw.chance(0.3) else []
    convs.append(conv(width, width, size, stride, gap * (size // 2), gap, groups=width))
    convs.append(conv(width, draw.choice([x.shape[1], *_WIDTHS]), 1))
    layers = nn.Sequential()
    for each in convs:
        layers.append(_finished(draw, each)[1])
        if draw.chance(0.6):
            layers.append(copy.copy(draw.choice(_ACTIVATIONS)))
    return _layer(layers)


def preactivated(draw, x):
    parts = batch_norm, activation, pointwise_conv
    return _layer(nn.Sequential(*(each(draw, x)[1] for each in parts)))


def narrow_conv(draw, x):
    """To a few channels, and perhaps from them again."""
    conv, few = _of_rank("Conv", x), draw.randint(1, 4)
    sizes = [(x.shape[1], few, 1), (few, draw.choice([16, 24, 32, 64]), draw.choice([1, 2, 4]))]
    layers = nn.Sequential()
    for before, after, stride in sizes[: draw.choice([1, 2])]:
        size = draw.choice([3, 3, 4, 5, 7, 9])
        layers.append(_finished(draw, conv(before, after, size, stride, size // 2))[1])
    return _layer(layers)


def small_groups(draw, x):
    groups = max(x.shape[1] // (each := draw.choice([2, 4, 8])), 1)
    options = {"stride": draw.choice([1, 1, 2]), "padding": 1, "groups": groups}
    return _finished(draw, _of_rank("Conv", x)(x.shape[1], groups * each, 3, **options))


def wide_conv(draw, x):
    conv, width, gap = (
        _of_rank("Conv", x),
        draw.choice([48, 64, 80, 130]),
        draw.choice([1, 1, 2, 3]),
    )
    wide = conv(width, draw.choice([32, 64, 72]), 3, padding=gap, dilation=gap)
    convs = conv(x.shape[1], width, 1), wide
    return _layer(nn.Sequential(*(_finished(draw, each)[1] for each in convs)))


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
    kind = draw.choice(["MaxPool", "AvgPool"])
    if kind == "MaxPool":
        options["dilation"] = draw.choice([1, 1, 1, 2])
    elif x.ndim > 3 and draw.chance(0.15):
        options["divisor_override"] = 3
    else:
        options["count_include_pad"] = draw.chance(0.5)
    return _layer(_of_rank(kind, x)(size, ceil_mode=draw.chance(0.3), **options))


def adaptive_pool(draw, x):
    kind = _of_rank(draw.choice(["AdaptiveMaxPool", "AdaptiveAvgPool"]), x)
    return _layer(kind(_each_axis(draw, x, [1, 2, 3, 7, 16])))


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
    return _one_of(
        draw,
        lambda x: x.softmax(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x * x.amax(1, keepdim=True).sigmoid(),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x: F.glu(x, 1),
    )


def channels_last_block(draw, x):
    width = draw.choice([x.shape[1], 16, 37])
    norm = _with_random_affine(draw.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=0.01))
    layers = [nn.Linear(x.shape[1], width), norm, nn.GELU(), nn.Linear(width, x.shape[1])]

    def as_tokens(x, layers):
        return layers(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])

    ways = as_tokens, lambda x, layers: layers(x.movedim(1, -1)).movedim(-1, 1)
    return *_one_of(draw, *ways), nn.Sequential(*layers[: draw.randint(1, 4)])


def linear_along_rows(draw, x):
    return _layer(nn.Linear(x.shape[-1], draw.choice([x.shape[-1], 1, 20])))


def gate(draw, x):
    """Squeeze-and-excitation."""
    width, end = x.shape[1], draw.choice([nn.Sigmoid, nn.Hardsigmoid])
    layers = nn.Sequential(nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, width), end())

    def gated(x, layers):
        return x * layers(x.flatten(2).mean(2))[(..., *[None] * (x.ndim - 2))]

    return gated, layers


def norm(draw, x):
    """With an `eps` under which a flat map does not magnify its rounding."""
    width, trailing = x.shape[1], x.shape[draw.randint(1, x.ndim - 1) :]
    kinds = [
        lambda: nn.GroupNorm(draw.choice([1, 2, 4, width]), width, 0.01, draw.chance(0.7)),
        lambda: _of_rank("InstanceNorm", x)(width, 0.01, affine=draw.chance(0.5)),
        lambda: nn.LayerNorm(trailing, 0.01, draw.chance(0.5)),
        lambda: nn.RMSNorm(trailing, 0.01, draw.chance(0.5)),
        lambda: draw.choice([nn.Softmax, nn.LogSoftmax])(draw.randrange(x.ndim)),
        lambda: nn.LocalResponseNorm(3),
    ]
    return _layer(_with_random_affine(draw.choice(kinds)()))


def reduction(draw, x):
    dims = draw.sample(range(x.ndim), draw.randint(1, x.ndim))
    names = "sum", "mean", "amax", "amin", "norm"
    reduced = operator.methodcaller(draw.choice(names), dim=dims, keepdim=True)
    draw.note(**{f"reduction {len(draw.notes)}": reduced})
    return _one_of(draw, lambda x: reduced(x).tanh(), lambda x: x - reduced(x).tanh())


def permuted(draw, x):
    order = draw.sample(range(x.ndim), x.ndim)
    back = sorted(range(x.ndim), key=order.__getitem__)
    draw.note(**{f"order {len(draw.notes)}": order})
    return _one_of(
        draw,
        lambda x: x.permute(order),
        lambda x: x.permute(order).tanh().permute(back),
        lambda x: x.permute(order)[..., 1:].softmax(-1).permute(back),
        lambda x: x[:, None].transpose(1, -1).relu().transpose(1, -1).squeeze(1),
    )


def regrouped(draw, x):
    return _one_of(
        draw,
        lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        lambda x: x.unflatten(1, (2, -1)).flatten(0, 1),
        lambda x: x.unflatten(1, (2, -1)).softmax(1).flatten(1, 2),
        lambda x: x.unflatten(-1, (-1, 2)).movedim(-1, 1).flatten(1, 2),
        lambda x: x.flatten(0, 1)[None],
        lambda x: x.reshape(*x.shape[:2], *x.shape[:1:-1]),
    )


def split(draw, x):
    dim = draw.randrange(x.ndim)
    draw.note(**{f"dim {len(draw.notes)}": dim})
    return _one_of(
        draw,
        lambda x: x.chunk(2, dim)[-1],
        lambda x: math.prod(x.chunk(2, dim)),
        lambda x: torch.cat(x.split(5, dim)[::-1], dim),
        lambda x: torch.cat([*x.chunk(3, dim), x.chunk(3, dim)[-1].relu()], dim),
        lambda x: x.select(dim, -1).unsqueeze(dim).expand_as(x) + x,
        lambda x: x.narrow(dim, 0, 1),
    )


def cast(draw, x):
    """Only upwards, since a coarser rounding would tell PyTorch's own errors from ours."""
    return _one_of(
        draw,
        lambda x: x.double().sigmoid().to(x.dtype),
        lambda x: (x.to(torch.promote_types(x.dtype, torch.float32)) * 0.3).type_as(x),
        lambda x: (x + x.double().tanh()).type_as(x),
        lambda x: x * x.double().mean().sigmoid(),
    )


def over_space(draw, x):
    axes = tuple(range(2, x.ndim))
    return _one_of(
        draw,
        lambda x: x * x.mean(axes, keepdim=True).sigmoid(),
        lambda x: F.group_norm(x, 1),
        lambda x: x.flip(-1),
        lambda x: x.transpose(2, -1),
    )


def same_values(draw, x):
    return _one_of(
        draw,
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: F.dropout(x, 0.0),
        lambda x: x.to(x.dtype),
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: x.clone(),
        lambda x: x * 1,
    )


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
    return _one_of(
        draw,
        lambda x, y: torch.cat([x, y], 1),
        lambda x, y: torch.cat([x, y], 1),
        lambda x, y: torch.cat([x, torch.cat([y, x], 1)], 1),
        lambda x, y: torch.cat([x[:, :1], y, y.relu()], 1),
    )


def joined(draw, x, y):
    dim = draw.randrange(x.ndim)
    draw.note(**{f"dim {len(draw.notes)}": dim})
    return _one_of(
        draw,
        lambda x, y: torch.cat([x, y], dim),
        lambda x, y: torch.stack([x, y], dim).amax(dim),
        lambda x, y: torch.stack([x, y], dim + 1).flatten(dim, dim + 1),
    )


def written_in_part(draw, x, y):
    parts = [
        slice(None),
        slice(None),
        slice(None),
        slice(1, None),
        slice(0, 4),
        slice(0, None, 2),
        0,
    ]
    index = tuple(draw.choice(parts) for _ in x.shape)
    draw.note(**{f"index {len(draw.notes)}": index})

    def assigned(x, y):
        x[index] = y[index] * 0.5
        return x

    def added(x, y):
        x[index] += y[index].tanh()
        return x

    return _one_of(draw, assigned, added)


# With how often each is drawn.
_UNARY = {square_conv: 22, pointwise_conv: 5, any_conv: 7, depthwise: 4, batch_norm: 6}
_UNARY |= {activation: 9, arithmetic: 3, pool: 4, interpolate: 5, pad: 4, crop: 2, shuffle: 2}
_UNARY |= {over_channels: 2, channels_last_block: 3, over_space: 1, same_values: 2}
_UNARY |= {contiguous: 2, reshaped: 1, written: 3}
_UNARY |= {separable: 6, preactivated: 3, narrow_conv: 3, small_groups: 3, wide_conv: 3}
_UNARY |= {adaptive_pool: 2, linear_along_rows: 1, gate: 2, norm: 5, reduction: 3}
_UNARY |= {permuted: 4, regrouped: 3, split: 4, cast: 2}
_BINARY = {residual: 18, concatenated: 9, joined: 5, written_in_part: 4}


def _step(draw, values, previous):
    kind = draw.weighted(_UNARY | _BINARY)
    if previous in (contiguous.__name__, reshaped.__name__, same_values.__name__) and draw.chance(
        0.5
    ):
        kind = written
    sources = [len(values) - 1 if draw.chance(0.8) else draw.randrange(len(values))]
    if kind in _BINARY:
        first, shape = 2 if kind is concatenated else 1, values[sources[0]].shape
        alike = [n for n, each in enumerate(values) if each.shape[first:] == shape[first:]]
        sources.append(draw.choice([n for n in alike if n != sources[0]] or alike))
        draw.shuffle(sources)
    return Step(kind.__name__, sources, *kind(draw, *(values[each] for each in sources)))


def takes(graph, x):
    """Whether eager PyTorch does, in every layout and in float64, and leaves `x` as it is."""
    calls = [(graph, arranged(x.clone())) for arranged in LAYOUTS.values()]
    for model, given in [*calls, (independent_copy(graph).double(), x.double().clone())]:
        try:
            results = model(given)
        except _REFUSALS:
            return False
        if not (all(y.numel() and y.isfinite().all() for y in results) and (given == x).all()):
            return False
    return True


def _random_steps(draw, x):
    """Each is drawn until PyTorch accepts one."""
    steps = [Step("copy", [0], torch.clone)] if draw.chance(0.1) else []
    values, count = Graph(steps, []).values(x), draw.randint(2, 10)
    while len(steps) < count:
        trial = x.clone()
        with contextlib.suppress(*_REFUSALS):
            step = _step(draw, values, steps[-1].name if steps else "").to(x.dtype).eval()
            found = Graph([*steps, step], []).values(trial)
            shares_input = found[-1].untyped_storage() is trial.untyped_storage()
            is_sound = not (step.may_copy and 0 in step.sources)  # or a write could reach the input
            if is_sound and not shares_input and 0 < found[-1].numel() <= _MOST_ELEMENTS:
                steps, values = [*steps, step], found
    return steps


def random_graph(draw, x):
    while True:
        steps = _random_steps(draw, x)
        others = draw.sample(range(len(steps)), draw.choice([0, 1, 1, 2]))
        graph = Graph(steps, [len(steps), *others]).eval().requires_grad_(False)
        draw.note(steps=[f"{n}: {step}" for n, step in enumerate(steps, 1)], outputs=graph.outputs)
        if takes(graph, x):
            return graph
