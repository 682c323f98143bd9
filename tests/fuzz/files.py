"""Saves a random model, damages or forges the file, and loads it."""

import copy
import functools
import json

import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from fuzz import loading, schemas
from fuzz.draw import Draw
from fuzz.graphs import Graph, Step, random_graph
from skimconv.ops.quantization import dequantize, quantize
from support.files import File

_CASES_PER_MODEL = 25  # since making one takes as long as forging many
_DTYPES = {torch.float32: 12, torch.bfloat16: 1, torch.float16: 1, torch.float64: 1}
_MARKS = "value", "tensor", "pruned", "device", "torch", "tuple", "dict", "record", "namedtuple"
_MARKS += ("quantized",)
_ODD = [None, True, False, "", "same", "\ud800", [], {}, [[]], 10**30, {"torch": "int64"}]


def _unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def _tokens(x):
    return x.flatten(2).mT


def _written(x):
    x = x.clone()
    x[:, 1, ::2] = x[:, 0, ::2].tanh()
    x.unfold(2, 2, 3).mul_(2)
    x.diagonal(0, 2, 3).fill_(0.5)
    x[:, [0, 2]] = 1
    return x


# Of maps [N, 4, 8, 8], with operators that `random_graph` has not.
RARE = [
    _unpooled,
    _written,
    lambda x: F.fold(F.unfold(x, 3, padding=1), 8, 3, padding=1),
    lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1).tanh(), align_corners=False),
    lambda x: F.interpolate(x, (5, 11), mode="bilinear", antialias=True),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: torch.einsum("ncij,ncjk->ncik", x, x) @ x,
    lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x.topk(2, 1)[0].sum(1, keepdim=True),
    lambda x: x[:, [2, 0]].roll(2, -1).repeat(1, 2, 1, 1).repeat_interleave(2, 2),
    lambda x: torch.where(x > 0, x.cumsum(2), x.sort(3)[0]).tril(),
    lambda x: F.embedding(x.argmax(1), torch.eye(4)) + x.std(1)[..., None],
    lambda x: torch.cat(x.tensor_split([1, 3], 1)[::-1], 1).index_select(2, torch.arange(3)),
    lambda x: torch.zeros_like(x).scatter(1, x.argmin(1, keepdim=True), 1.0) + x.new_ones(8),
    lambda x: x * (x.flatten(2).argmax(2) // 8 % 3)[..., None, None],
    lambda x: sc.avg_pool(sc.max_pool(x, 3, 1, 1), 2),
    lambda x: sc.conv(x, torch.ones(2, 4, 3, 3), padding=1, mask=torch.eye(8)),
]
RARE_LAYERS = [
    (lambda x, layer: layer(*[_tokens(x)] * 3)[0], lambda: nn.MultiheadAttention(4, 2)),
    (
        lambda x, layer: layer(*[_tokens(x)] * 3)[0],
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    (
        lambda x, layer: layer(_tokens(x)),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ),
    (lambda x, layer: layer(x[:, 0])[0], lambda: nn.LSTM(8, 3, 2, bidirectional=True)),
    (lambda x, layer: layer(x[:, 0])[0], lambda: nn.GRU(8, 3, batch_first=True)),
]


def rare_model(function, *layers):
    first = Step("conv", [0], lambda x, conv: conv(x), nn.Conv2d(3, 4, 3, padding=1))
    return Graph([first, Step("rare", [1], function, *(make() for make in layers))], [2]).eval()


def quantized_model(draw):
    """As the front ends leave one, without waiting for torchao."""
    dtype, density = draw.choice([torch.uint8, torch.int8]), draw.choice([0.2, 1])
    bounds, divides = torch.iinfo(dtype), draw.chance(0.5)
    steps = torch.tensor(0.03), torch.tensor(bounds.min + draw.choice([0, 128]), dtype=dtype), 1

    def rounded(x):
        return dequantize(quantize(x, *steps, bounds.min, bounds.max, divides), *steps)

    def layer(function, *shape, axis=0, **settings):
        integers = (torch.randint(-127, 128, shape) * (torch.rand(shape) < density)).char()
        scale = (torch.rand(draw.choice([(), (shape[axis],)])) + 0.5) / 400
        weight, bias = (integers, scale, scale.char(), axis), torch.randn(shape[axis])
        return lambda x: function(rounded(x), dequantize(*weight), bias, **settings)

    first, second = layer(F.conv2d, 8, 4, 3, 3, padding=1), layer(F.conv2d, 4, 8, 1, 1)
    depthwise = layer(F.conv2d, 8, 1, 3, 3, padding=1, groups=8)
    last = draw.choice([layer(F.linear, 5, 4), layer(F.conv_transpose2d, 4, 3, 2, 2, axis=1)])

    def function(x):
        y = second(F.relu6(depthwise(first(x).relu()))) + rounded(x)
        return last(F.max_pool2d(rounded(y), 2))

    return rare_model(function)


def _saved(draw, path):
    """The input of the model that is now in the file."""
    if draw.chance(0.15):
        x, model = torch.randn(2, 3, 8, 8), quantized_model(draw)
    elif draw.chance(0.25):
        x = torch.randn(2, 3, 8, 8)
        model = rare_model(*draw.choice([*zip(RARE), *RARE_LAYERS]))
    else:
        rank = draw.weighted({1: 1, 2: 8, 3: 1})
        spatial = [draw.randint(*[(5, 40), (6, 20), (4, 8)][rank - 1]) for _ in range(rank)]
        x = torch.randn(draw.choice([1, 2]), draw.choice([1, 3, 16]), *spatial)
        model = random_graph(draw, x := x.to(draw.weighted(_DTYPES)))
    wrapper = draw.choice([sc.optimize, sc.Masked, sc.Stream])(model, exact=draw.chance(0.2))
    with sc.backend("torch"):
        wrapper(x)
    sc.save(wrapper, path)
    return x


_latest = {}


def _seed_file(draw, path):
    if (number := draw.number // _CASES_PER_MODEL) not in _latest:
        _latest.clear()
        torch.manual_seed(number)
        x = _saved(shared := Draw(number), path)
        _latest[number] = x, path.read_bytes(), shared.notes.get("steps")
    x, content, steps = _latest[number]
    torch.manual_seed(draw.number)
    draw.note(steps=steps)
    path.write_bytes(content)
    return x


def _places(nested):
    """Each container inside, with each of its keys."""
    if isinstance(nested, (dict, list)):
        for key in [*nested] if isinstance(nested, dict) else range(len(nested)):
            yield nested, key
            yield from _places(nested[key])


def _arguments(file):
    nodes = file.graph["nodes"]
    return [place for x in nodes for key in ("positional", "named") for place in _places(x[key])]


def _put(draw, places, new):
    if places:
        holder, key = draw.choice(places)
        old, holder[key] = holder[key], copy.deepcopy(new(holder[key]))
        change = f"{old!r:.80} to {holder[key]!r:.80} in {holder!r:.200}"
        draw.note(**{f"change {len(draw.notes)}": change})


# Each changes a file in place.


def number(draw, file):
    def other(old):
        if type(old) is bool:
            return not old
        if draw.chance(0.6):
            return draw.choice([old + 1, old - 1, 2 * old, -old, type(old)(0), type(old)(1)])
        return draw.choice(schemas.INTEGERS if type(old) is int else schemas.FLOATS)

    places = [(x, key) for x, key in _arguments(file) if key not in ("value", "tensor")]
    _put(draw, [(x, key) for x, key in places if type(x[key]) in (bool, int, float)], other)


def reference(draw, file):
    def other(old):
        mark = draw.choice([*old, *old, "value", "tensor"])
        return {
            mark: draw.randint(-1, len(file.tensors if mark == "tensor" else file.graph["nodes"]))
        }

    places = [(x, key) for x, key in _places(file.graph) if type(x[key]) is dict]
    _put(draw, [(x, key) for x, key in places if [*x[key]] in (["value"], ["tensor"])], other)


@functools.cache
def _kinds(name):
    target = schemas.known_operator(name)
    return [str(each.type) for each in target._schema.arguments] if target else []


def operator(draw, file):
    """Mostly for one that takes the same types."""
    for node in draw.sample(nodes := file.graph["nodes"], min(len(nodes), 1)):
        count, names = len(node["positional"]), schemas.overloads()
        alike = [x for x in names if _kinds(x)[:count] == _kinds(node["operator"])[:count]]
        unknown = ["getitem", "aten.relu_.default", "aten.add.out", "aten.add.int", "os.system"]
        new = draw.choice(draw.choice([alike or names] * 6 + [names, unknown]))
        _put(draw, [(node, "operator")], lambda _, new=new: new)


def length(draw, file):
    """Of a list of arguments, of sizes or of nodes."""

    def other(old):
        at = draw.randint(0, len(old))
        longer = [*old[:at], draw.choice([*old, *old, 1, None]), *old[at:]]
        return draw.choice([longer, old[:at], old[:at] + old[at + 1 :], draw.sample(old, len(old))])

    _put(draw, [(x, key) for x, key in _places(file.graph) if type(x[key]) is list], other)


def naming(draw, file):
    """The last arguments get names."""
    for node in draw.sample(nodes := file.graph["nodes"], min(len(nodes), 2)):
        if target := schemas.known_operator(node["operator"]):
            at, names = draw.randrange(3), [each.name for each in target._schema.arguments]
            node["named"] |= zip(names[at:], node["positional"][at:], strict=False)
            del node["positional"][at:]


def anything(draw, file):
    places = [*_places(file.description)]
    holder, key = draw.choice(places)
    odd = [
        *_ODD,
        holder[key],
        holder[key],
        {draw.choice(_MARKS): draw.choice([holder[key], *_ODD])},
    ]
    _put(draw, places, lambda _: draw.choice(odd))


def setting(draw, file):
    file.description["wrapper"] = draw.choice(["optimize", "Masked", "Stream", "Stream"])
    layer = draw.choice([each["layer"] for each in file.graph["nodes"]] or [""])
    value = draw.choice([*schemas.FLOATS, *_ODD, True, {layer: draw.choice(schemas.FLOATS)}])
    names = "exact", "strict", "threshold", "tolerance", "layer_thresholds", "model"
    file.description["settings"] = {draw.choice(names): value} if draw.chance(0.7) else {}


def tensor(draw, file):
    for name in draw.sample([*file.tensors], min(len(file.tensors), 1)):
        x, change = file.tensors.pop(name), draw.randrange(8)
        if change == 0:
            name = draw.choice([f"{name}.bits", name.removesuffix(".bits"), "0", "x"])  # noqa: PLW2901
        elif change == 1:
            x = x.reshape(draw.sample(x.shape, x.ndim))
        elif change < 4 and x.numel():  # so a bitmap or a list has other positions
            x.view(-1).view(torch.uint8)[draw.randrange(x.nbytes)] ^= 1 << draw.randrange(8)
        else:
            x = schemas.hostile_tensor(draw, x.shape, x.dtype)
        file.tensors[name] = x
        draw.note(**{f"tensor {name}": (change, x.dtype, x.shape)})


_FORGERIES = {number: 10, reference: 4, operator: 6, length: 3, naming: 1, setting: 1, tensor: 5}


def forged(draw):
    with loading.scratch_file(draw) as path:
        x, file = _seed_file(draw, path), File.read(path)
        kinds = [
            draw.weighted(_FORGERIES | {anything: 4}) for _ in range(draw.choice([1, 1, 2, 3]))
        ]
        for kind in kinds:
            kind(draw, file)
            if kind in (anything, length):  # after which the others may not find their way
                break
        if draw.chance(0.1):
            x = schemas.hostile_tensor(draw, x.shape, x.dtype) if draw.chance(0.5) else x[..., 1:]
        return f"forged {loading.outcome(draw, file.write(path), [x[(0,) * (x.ndim - 8)]])}"


def _garbled(draw, content, stop):
    at, other = draw.randrange(stop), draw.randrange(stop)
    new = draw.choice([b"", draw.randbytes(1), b"%d" % draw.randrange(10), content[other:][:9]])
    return content[:at] + new + content[at + draw.choice([len(new), len(new), 1, len(content)]) :]


def damaged(draw):
    """In its bytes, or with a mended checksum in the text of its description."""
    with loading.scratch_file(draw) as path:
        x, content = _seed_file(draw, path), path.read_bytes()
        if draw.chance(0.4):
            text = json.dumps((file := File.read(path)).description).encode()
            file.write(path, description=_garbled(draw, text, len(text)).decode("latin-1"))
        else:
            header = 8 + int.from_bytes(content[:8], "little")
            path.write_bytes(_garbled(draw, content, draw.choice([8, header, len(content)])))
        return f"damaged {loading.outcome(draw, path, [x])}"


def intact(draw):
    with loading.scratch_file(draw) as path:
        found = loading.outcome(draw, path, [_seed_file(draw, path)])
    assert "refused" not in found or "elements" in draw.notes["refusal"]
    return f"intact {found}"
