"""Results as plain data, which depends on no class of skimconv, and the files that hold them."""

import io
import json
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import skimconv as sc
from skimconv.compat import spconv

FOLDER = Path(__file__).parent
INTERFACE, OBJECTS, PROGRAM = "interface.json", "objects.zip", "program.pt2"
RELEASES = sorted(path.parent.name for path in FOLDER.glob(f"*/{INTERFACE}"))


def plain(value):
    if isinstance(value, sc.SparseTensor):
        value = value.features, value.coords, value.spatial_shape, value.batch_size
    elif isinstance(value, spconv.SparseConvTensor):
        value = value.features, value.indices, value.spatial_shape, value.batch_size
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def outcome(case, subject, inputs):
    """The results of using `subject`, and the gradients that they give its parameters."""
    results = plain(case.use(subject, *inputs))
    tensors = [each for each in tree_leaves(results) if isinstance(each, Tensor)]
    losses = [each.square().sum() for each in tensors if each.requires_grad]
    gradients = {}
    if losses and isinstance(subject, nn.Module):
        parameters = dict(subject.named_parameters())
        found = torch.autograd.grad(sum(losses), list(parameters.values()))
        gradients = dict(zip(parameters, found, strict=True))
    return {"results": results, "gradients": gradients}


def settings(subject):
    """The public attributes that are numbers, strings or sequences of them, such as `stride`."""
    return {
        name: plain(value)
        for name, value in getattr(subject, "__dict__", {}).items()
        if not name.startswith("_")
        and all(type(each) in (bool, int, float, str) for each in tree_leaves(value))
        and type(value) is not dict
    }


def assert_same(actual, expected, where="outcome"):
    """Floats to the rounding of another CPU or algorithm, and all else exactly."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for number, each in enumerate(expected):
            assert_same(actual[number], each, f"{where}[{number}]")
    elif isinstance(expected, Tensor):
        error = 2e-5 * float(expected.detach().abs().max()) if expected.is_floating_point() else 0
        message = lambda text: f"{where}: {text}"  # noqa: E731
        torch.testing.assert_close(actual, expected, rtol=0, atol=error, msg=message)
    else:
        assert actual == expected, where


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=False)


class Release:
    """The files of one release."""

    def __init__(self, commit):
        self.folder = FOLDER / commit
        self.interface = json.loads((self.folder / INTERFACE).read_text(encoding="utf-8"))
        with zipfile.ZipFile(self.folder / OBJECTS) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}

    def __repr__(self):
        return self.folder.name

    def names(self, kind):
        suffix = f"/{kind}.pt"
        return [name.removesuffix(suffix) for name in self.files if name.endswith(suffix)]

    def subject(self, name):
        return unpickled(self.files[f"{name}/object.pt"])

    def data(self, name, kind):
        return torch.load(io.BytesIO(self.files[f"{name}/{kind}.pt"]), weights_only=True)
