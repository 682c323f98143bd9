"""Files with one call of an allowed operator, whose arguments are drawn from its schema."""

import functools
import math
import operator
import re

import torch

from fuzz import loading
from skimconv.compiler.saving.literals import DTYPES
from skimconv.compiler.saving.operators import ELEMENTWISE, KNOWN, RECURRENT, known_operator
from support.files import File, Pruned, Quantized, Value

INTEGERS = [*range(-3, 9), 0, 0, -1, 63, 64, 65, 1000, 1 << 14, 1 << 16, 1 << 20, -(1 << 20)]
INTEGERS += [
    (sign << n) - less for n in (30, 31, 32, 62, 63) for sign in (1, -1) for less in (0, 1)
]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1.0, 1.01, 2.0, 1e-30, 1e-300, 1e4, 1e9, 1e30, -1e30, 1e300]
FLOATS += [math.inf, -math.inf, math.nan]
_WORDS = {
    "padding": ["same", "valid"],
    "mode": ["constant", "reflect", "replicate", "circular"],
    "padding_mode": ["zeros", "zeros", "reflect", "replicate", "circular"],
    "rounding_mode": ["floor", "trunc"],
    "approximate": ["none", "tanh"],
    "reduce": ["add", "multiply"],
    "indexing": ["ij", "xy"],
    "ord": ["fro", "nuc"],
    "backend": ["auto", "llvm", "torch"],
    "equation": ["...a,...b->...ab", "abcd,abed->abce", "...,...", "abcd,efgh", "...aa", "ab,bc"],
}
_USUAL = {"has_biases": True, "num_layers": 1, "train": False, "bidirectional": False}
_USUAL |= {"low": 0, "high": 127}
_RANKS = dict.fromkeys(("mm", "addmm", "t", "embedding"), 0) | {"outer": -1, "meshgrid": -1}
_RANKS |= dict.fromkeys(("bmm", "baddbmm", "col2im", *RECURRENT), 1)
_OF_COL2IM = {"output_size": [3, 3], "kernel_size": [2, 2], "padding": [0, 0]}
_OF_COL2IM |= {"stride": [1, 1], "dilation": [1, 1]}
_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last]
_FORMATS += [torch.channels_last_3d]
_OF_CHANNELS = {"weight", "bias", "running_mean", "running_var"}
_OF_WINDOWS = {"kernel_size": (1, 3), "stride": (1, 2), "dilation": (1, 2), "padding": (0, 1)}
_OF_WINDOWS |= {"output_padding": (0, 0), "before": (0, 1), "after": (0, 1), "output_size": (1, 9)}


@functools.cache
def overloads():
    packets = {name: operator.attrgetter(name)(torch.ops) for name in sorted(KNOWN)}
    names = (f"{name}.{each}" for name, packet in packets.items() for each in packet.overloads())
    return [name for name in names if known_operator(name)]


def hostile_tensor(draw, shape, dtype):
    """With another shape, another dtype, or extreme values."""
    shape, change = [*shape], draw.choice(["size", "size", "rank", "dtype", "values"])
    if change == "size" and shape:
        shape[draw.randrange(len(shape))] = draw.choice([0, 0, 1, 1, 2, 3, 7, 40])
    elif change == "rank":
        shape = draw.choice([[], [0], shape[1:], shape[:-1], [1, *shape], [*shape, 2], [1] * 70])
    elif change == "dtype":
        dtype = draw.choice([*DTYPES.values()])
    return _tensor(draw, shape, dtype, is_extreme=change == "values" or draw.chance(0.2))


def _tensor(draw, shape, dtype, is_extreme=False):
    count = math.prod(shape)
    if not is_extreme or dtype == torch.bool:
        x = torch.rand(count) + 0.1 if dtype.is_floating_point else torch.randint(2, (count,))
        return x.to(dtype).view(shape)
    if dtype.is_floating_point:
        pool = torch.tensor(draw.sample(FLOATS, 3), dtype=torch.float64)
    else:
        pool = torch.tensor([torch.iinfo(dtype).min, -1, draw.choice([1, torch.iinfo(dtype).max])])
    return pool[torch.randint(3, (count,))].to(dtype).view(shape)


class _Arguments:
    """Most fit each other, so that the few which do not get past the operator's first checks."""

    def __init__(self, draw, name):
        self.draw, self.name, self.inputs, self.values = draw, name, [], []
        self.share = draw.choice([0, 0.1, 0.2, 0.4])  # of those that are hostile
        found = re.search(r"(\d)d", name)
        self.rank = int(found[1]) if found else draw.choice([2, 2, 2, 2, 1, 0, 3])
        self.rank = _RANKS.get(name, self.rank)
        side = draw.choice([2, 4, 4, 6])
        self.shape = [
            side if draw.chance(0.7) else draw.randint(1, 7) for _ in range(self.rank + 2)
        ]
        self.shape = [side] * len(self.shape) if draw.chance(0.4) else self.shape
        self.shape = [2, 8, 4] if name == "col2im" else self.shape
        self.dtype = draw.choice([*DTYPES.values()]) if draw.chance(0.3) else torch.float32
        self.is_extreme = draw.chance(0.1)
        if name.endswith("quantize"):
            self.integers = draw.choice([torch.uint8, torch.int8, torch.int8, torch.int32])
            self.steps = draw.choice([[], [], self.shape[:1]])

    def of(self, kind, name):
        draw, (outer, _, inner) = self.draw, kind.removesuffix("]").partition("[")
        if outer == "Optional":
            return None if draw.chance(0.7 if name == "mask" else 0.4) else self.of(inner, name)
        if self.name in RECURRENT and name in ("hx", "params"):
            return self._recurrent(name)[slice(None) if inner else 0]
        if outer == "List":
            return self._list(inner, name)
        is_hostile = draw.chance(self.share)
        if name in _USUAL and not is_hostile:
            return _USUAL[name]
        if kind == "Tensor":
            return self._operand(name, is_hostile)
        if kind in ("int", "SymInt"):
            return draw.choice(INTEGERS) if is_hostile else self._integer(name)
        if kind in ("float", "number"):
            usual = [0.0] if name == "dropout_p" else [0.5, 1, 2, 2, 3, 1.5]
            return draw.choice([*FLOATS, *INTEGERS, True] if is_hostile else usual)
        if kind == "str":
            return draw.choice(["", "\0", "é", "triton"] if is_hostile else _WORDS.get(name, [""]))
        choices = {
            "bool": [False, False, True],
            "ScalarType": [*DTYPES.values()],
            "MemoryFormat": _FORMATS,
            "Layout": [torch.strided],
            "Device": [torch.device("cpu")],
        }
        return draw.choice(choices.get(kind, [None]))

    def _integer(self, name):
        if "dim" in name or "axis" in name or name in ("source", "destination"):
            return self.draw.randrange(-len(self.shape), len(self.shape))
        if name == "groups" and "conv" in self.name:
            return 1
        return self.draw.randint(*_OF_WINDOWS.get(name, self.draw.choice([(0, 3), (1, 2)])))

    def _list(self, kind, name):
        draw, count = self.draw, self.draw.randint(1, 2)
        if name in _OF_WINDOWS or name == "scale_factors":
            count = 2 if "col" in self.name else self.rank * (2 if "_pad" in self.name else 1)
        elif name in ("pad", "repeats"):
            count = (
                len(self.shape) if name == "repeats" else 2 * draw.randint(1, max(self.rank + 1, 1))
            )
        if draw.chance(self.share / 2):
            count = draw.choice([0, 0, 1, count + 1, max(count - 1, 0), 70])
        found = {
            "size": draw.choice([self.shape, self.shape[::-1], [-1], [2, *self.shape]]),
            "shape": self._weight_shape() if "conv" in self.name else [-1, self.shape[0]],
            "normalized_shape": self.shape[-1:],
            "sizes": [1, -1],
            "output_size": [3] * self.rank if self.name in ("conv", "pruned_conv") else None,
            "split_sizes": [1, self.shape[0] - 1],
            "dims": draw.sample(range(len(self.shape)), len(self.shape)),
        }
        found = (_OF_COL2IM if self.name == "col2im" else found).get(name)
        if found is not None and draw.chance(0.8):
            return [draw.choice(INTEGERS) if draw.chance(self.share) else n for n in found]
        if "Tensor" not in kind and draw.chance(0.3):
            return [self.of(kind, name)] * count
        return [self.of(kind, name) for _ in range(count)]

    def _recurrent(self, name):
        """For one layer with biases, in one direction."""
        (_, batch, width), rows = self.shape, RECURRENT[self.name] * 3
        shapes = (
            [(1, batch, 3)] * 2 if name == "hx" else [(rows, width), (rows, 3), (rows,), (rows,)]
        )
        return [self._made(name, each, self.dtype, self.draw.chance(self.share)) for each in shapes]

    def _weight_shape(self):
        return [self.shape[1], self.shape[1], *[2] * self.rank]

    def _operand(self, name, is_hostile):
        draw, shape, dtype = self.draw, self.shape, self.dtype
        if self.name in ELEMENTWISE and self.inputs and draw.chance(0.2):
            return draw.choice([*FLOATS, *INTEGERS, True] if is_hostile else [2, -1, 0.5])
        if name == "positions" and not is_hostile:
            return torch.tensor([0, 1])
        if self.name.endswith("quantize"):
            shape = shape if name == "x" else self.steps
            dtype = self.integers if name == "zero" or (name, self.name[0]) == ("x", "d") else dtype
        elif name in ("index", "indices"):
            dtype = draw.choice([torch.int64] * 5 + [torch.int32, torch.bool, torch.uint8])
            shape = draw.choice([shape, shape, shape[:1], shape[:1], []])
        elif name in ("mask", "condition"):
            shape, dtype = [3] * self.rank if "conv" in self.name else shape, torch.bool
        elif name in ("positions", "values") and "conv" in self.name:
            shape, dtype = [2], torch.int64 if name == "positions" else dtype
        elif name == "weight" and "conv" in self.name:
            shape = self._weight_shape()
        elif name in _OF_CHANNELS and self.name not in ("embedding", "lerp"):
            shape = shape[-1:] if re.search("linear|layer_norm|rms", self.name) else shape[1:2]
            shape = shape * 2 if (self.name, name) == ("linear", "weight") else shape
        elif name == "grid":
            shape = [shape[0], *shape[2:], self.rank]
        elif self.inputs and draw.chance(0.2):
            shape = draw.choice([[], shape[1:], [1, *shape[1:]], [*shape[:-1], 1]])
        elif name == "theta":
            shape = [shape[0], self.rank, self.rank + 1]
        elif name == "src" and self.name in ("select_scatter", "diagonal_scatter"):
            shape = shape[1:]
        return self._made(name, shape, dtype, is_hostile)

    def _made(self, name, shape, dtype, is_hostile):
        """A constant, or a further input."""
        draw = self.draw
        x = _tensor(draw, shape, dtype, self.is_extreme)
        x = hostile_tensor(draw, shape, dtype) if is_hostile else x
        if name == "weight" and x.ndim > 1 and draw.chance(0.2):
            return Pruned(x.flatten()[::3], torch.arange(x.numel())[::3], [*x.shape])
        if name == "weight" and x.ndim > 1 and draw.chance(0.25):
            return self._quantized(x.shape)
        later = 0.85 if name in (*_OF_CHANNELS, "scale", "zero") else 0.5
        if x.ndim > 8 or draw.chance(later if self.inputs else 0.05):
            return x
        self.inputs.append(x)
        self.values.append(Value(len(self.inputs) - 1))
        return self.values[-1]

    def _quantized(self, shape):
        draw, axis = self.draw, self.draw.choice([0, 0, 0, 1, -1])
        dtype, steps = draw.choice([torch.int8, torch.uint8]), draw.choice([[], [shape[axis]]])
        integers, scale, zero = (
            (hostile_tensor if draw.chance(self.share) else _tensor)(draw, *each)
            for each in ((shape, dtype), (steps, self.dtype), (steps, dtype))
        )
        if draw.chance(0.4):
            kept = torch.arange(integers.numel())[::3]
            integers = [integers.flatten()[kept], kept, [*shape]]
        return Quantized(integers, scale, zero, axis)


def _source(draw, x, value):
    """Another input, and a call that makes one like `x` of it: a view, or a kernel's result."""
    dim, ways = draw.randrange(x.ndim), [(x.transpose(0, -1), "transpose.int", 0, -1)]
    ways.append((x.narrow(dim, 0, 1), "expand.default", [*x.shape]))
    ways.append((x.repeat_interleave(2, dim), "slice.Tensor", dim, 1, None, 2))
    ways.append((x.flatten(), "view.default", [*x.shape]))
    if x.shape[dim] == 1:
        ways += [(x.squeeze(dim), "unsqueeze.default", dim)] * 4
    if x.is_floating_point() and 2 < x.ndim < 6:
        weight = torch.eye(x.shape[1], dtype=x.dtype)[(..., *[None] * (x.ndim - 2))]
        ways += [(x, f"conv{x.ndim - 2}d.default", weight)] * 3
    x, name, *rest = draw.choice(ways)
    draw.note(source=(name, _described(rest)))
    return x.contiguous(), (f"aten.{name}", [value, *rest])


def _described(each):
    if isinstance(each, torch.Tensor):
        return f"{each.dtype}{[*each.shape]} {each.flatten()[:2].tolist()!s:.44}"
    return [*map(_described, each)] if isinstance(each, list) else each


def one_operator(draw):
    name = draw.choice(overloads())
    if name.split(".")[1] in ELEMENTWISE and draw.chance(0.7):  # they are many, and much alike
        name = draw.choice(overloads())
    schema = known_operator(name)._schema
    arguments, positional, named = _Arguments(draw, name.split(".")[1]), [], {}
    has_ended = False
    for each in schema.arguments:
        is_left_out = each.has_default_value() and draw.chance(0.2)
        has_ended |= is_left_out
        is_named = each.kwarg_only or draw.chance(0.005)
        if not is_left_out and (is_named or not has_ended):
            found = arguments.of(str(each.real_type), each.name)
            named.update({each.name: found}) if is_named else positional.append(found)
    inputs, calls = arguments.inputs, []
    for number, x in enumerate(inputs):
        if x.ndim and x.numel() and draw.chance(0.4):
            inputs[number], call = _source(draw, x, Value(number))
            arguments.values[number].value = len(inputs) + len(calls)
            calls.append(call)
    calls.append((name, positional, named))
    if [str(each.type) for each in schema.returns] != ["Tensor"]:
        calls.append(
            ("getitem", [Value(len(inputs) + len(calls) - 1), draw.choice([0, 0, 0, 1, 1, -1, 2])])
        )
    draw.note(operator=name, inputs=_described(inputs), positional=_described(positional))
    draw.note(named={key: _described(each) for key, each in named.items()})
    wrapper = draw.choice(["optimize", "Masked", "Stream"])
    with loading.scratch_file(draw) as path:
        File.calling(inputs, *calls, wrapper=wrapper).write(path)
        return f"operator {loading.outcome(draw, path, inputs)}"
