"""Pruned layers through a state dict. A damaged one is refused by name, or gives a valid layer."""

import io
import zlib

import numpy as np
import torch

import skimconv as sc
from fuzz import geometry
from fuzz.convolutions import thin
from fuzz.operands import assert_same, operand
from support import reference
from support.cases import Case, case
from support.compare import assert_exact


def _problem(draw):
    """Without spatial axes it stands for a linear layer."""
    if draw.chance(0.2):
        return case((), (), draw.edge(129), draw.edge(65), batch=draw.edge(9))
    axes, counts = geometry.windows(draw, draw.rank(), 12), (draw.edge(9), draw.edge(9))
    return geometry.convolution(draw, axes, *counts, draw.randint(1, 2), cells=12)


def _new_layer(problem, dtype):
    counts = problem.groups * problem.inputs, problem.groups * problem.outputs
    if not problem.kernel:
        return sc.nn.PrunedLinear(*counts, dtype=dtype)
    kind = sc.nn.PrunedConvTranspose if problem.transposed else sc.nn.PrunedConv
    return kind(*counts, problem.kernel, groups=problem.groups, dtype=dtype, **problem.options)


def _one_changed(draw, entry):
    flat = entry.flatten().clone()
    if len(flat):
        at = draw.randrange(len(flat))
        if entry.dtype == torch.uint8:
            flat[at] ^= 1 << draw.randrange(8)
        else:
            flat[at] = draw.choice([-1, 0, 2, 7] + [2**31, 2**62] * (entry.dtype == torch.int64))
    return flat.view(entry.shape)


def _noise(draw, entry):
    count = draw.choice([entry.numel(), draw.randrange(20)])
    return torch.randint(draw.choice([2, 256]) if entry.itemsize == 1 else 3, [count]).to(entry)


_DAMAGES = {
    "one element": _one_changed,
    "noise": _noise,
    "cut": lambda draw, entry: entry.flatten()[: draw.randint(0, entry.numel())],
    "doubled": lambda draw, entry: entry.flatten().repeat(2),
    "reversed": lambda draw, entry: entry.flatten().flip(0).view(entry.shape),
    "dtype": lambda draw, entry: entry.to(draw.choice([torch.int32, torch.float64, torch.bool])),
    "axes": lambda draw, entry: entry[None],
    "no tensor": lambda draw, entry: draw.choice([None, 3, "text", entry.tolist()]),
    "meta": lambda draw, entry: entry.to("meta"),
}


def _damage(draw, state):
    name = "weight_gaps" if draw.chance(0.4) else draw.choice(sorted(set(state) - {"bias"}))
    how = draw.choice([*_DAMAGES, "one element", "one element", "missing"])
    draw.note(damaged=name, how=how)
    entry = state.pop(name)
    if how != "missing":
        state[name] = _DAMAGES[how](draw, entry)
    # With a checksum that fits, the damage reaches the decoder.
    if how in ("one element", "noise", "cut", "doubled", "reversed") and draw.chance(0.7):
        parts = state["weight_shape"].numpy().astype("<i8"), state["weight_gaps"].numpy()
        state["weight_checksum"] = torch.tensor(
            zlib.crc32(b"".join(map(np.ndarray.tobytes, parts)))
        )


def _check_layer(draw, layer, problem):
    """It computes what its own weight says."""
    x = operand(draw, "x", problem.shapes[0])
    with torch.no_grad():
        if problem.kernel:
            expected = Case.expected(problem, x, layer.weight, layer.bias)
        else:
            expected = reference.conv(x[..., None], layer.weight[..., None], layer.bias)[..., 0]
        assert_same(layer(x), expected)


def saved(draw):
    problem = thin(draw, _problem(draw.recurring(8)))
    draw.note(problem=problem)
    source, loaded = (_new_layer(problem, draw.dtype) for _ in range(2))
    values = operand(draw, "values", problem.shapes[1])
    source.set_weight(problem.weight.with_values(values))
    for layer in source, loaded:
        layer.bias.data.copy_(operand(draw, "bias", problem.shapes[2]))
    state = source.state_dict()
    if draw.chance(0.3):
        torch.save(state, file := io.BytesIO())
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_exact(loaded.weight, problem.dense(values))
        assert_exact(loaded.bias, source.bias)
    else:
        _damage(draw, state)
        refusal = None
        try:
            loaded.load_state_dict(state)
        except (ValueError, RuntimeError) as error:
            refusal = str(error)
        if refusal is not None:
            assert refusal.startswith("cannot load"), refusal
            assert loaded.pruned_weight.nnz == 0, "a refused state changed the layer"
    _check_layer(draw, loaded, problem)
