"""A sparse layer that finds no new sites does not wait, and still sees edited indices."""

import contextlib

import pytest
import torch

import skimconv as sc
import skimconv.compat.minkowski as me
from skimconv.compat import spconv
from skimconv.core import copies, private
from support.compare import assert_exact
from triton_backend.watching import never_waiting, waits

pytestmark = pytest.mark.usefixtures("triton", "_as_on_a_device")
each_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])


@pytest.fixture
def _as_on_a_device(monkeypatch):
    monkeypatch.setattr(copies, "is_on_host", lambda tensor: False)


def rows():
    return torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[0, 3], [0, 0], [0, 1]]).int()


def summing(kind, *window, **named):
    layer = kind(1, 1, *window, bias=False, **named)
    torch.nn.init.ones_(layer.weight)
    return layer


def test_sites_are_made_while_another_thread_compiles():
    with private.claiming_to_export():
        x = sc.SparseTensor(*rows(), (8,), 1)
    assert x.coords.tolist() == rows()[1].tolist()


@each_mode
def test_spconv_waits_only_for_new_sites(mode):
    same, other = summing(spconv.SubMConv1d, 3, indice_key="same"), summing(spconv.SubMConv1d, 5)
    down = summing(spconv.SparseConv1d, 2, 2, indice_key="down")
    up = summing(spconv.SparseInverseConv1d, 2, indice_key="down")
    with mode():
        x = same(spconv.SparseConvTensor(*rows(), [8], 1))
        with never_waiting():
            x = other(same(x) + x)
        with waits() as counted:
            coarse = down(x)
        assert counted
        with never_waiting():
            y = other(coarse)
            y = spconv.SparseConvTensor(y.features, y.indices, [4], 1, indice_dict=y.indice_dict)
            y = spconv.pool.SparseMaxPool(1, 3, subm=True)(same(up(y)))
            if y.features.requires_grad:
                y.features.sum().backward()


@each_mode
@pytest.mark.parametrize("whose", ["the user's", "a submanifold layer's", "a strided layer's"])
@pytest.mark.parametrize("edit", ["in place", "through a view", "assigned", "its data assigned"])
def test_spconv_sees_edited_indices(edit, whose, mode):
    layer = summing(spconv.SubMConv1d, 3)
    with mode():
        x = spconv.SparseConvTensor(*rows(), [8], 1)
        if whose != "the user's":
            x = (layer if "subm" in whose else summing(spconv.SparseConv1d, 2))(x)
        assert not torch.equal(layer(x).features, x.features)
        if edit == "in place":
            x.indices *= 2
        elif edit == "through a view":
            x.indices[:, 1].mul_(2)
        elif edit == "assigned":
            x.indices = x.indices * 2
        else:
            with torch.inference_mode(x.indices.is_inference()):
                x.indices.data = x.indices * 2
        assert_exact(layer(x).features, x.features)  # no site has a neighbour now


def test_minkowski_waits_only_for_new_sites():
    same, other = (me.MinkowskiConvolution(1, 1, size, dimension=1) for size in (3, 5))
    down = me.MinkowskiConvolution(1, 1, 2, 2, dimension=1)
    up = me.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1)
    x = same(me.SparseTensor(*rows()))
    coarse = down(x)
    with never_waiting():
        (other(up(same(coarse))) + x).F.sum().backward()


@each_mode
def test_compiled_layers_wait_only_for_new_sites(mode):
    weight = torch.ones(1, 1, 3)

    def waits_with(depth):
        def model(x):
            for stride in 2, None:
                for _ in range(depth):
                    x = sc.conv(x, weight, padding=1, sites=x)
                x = sc.conv(x, weight, stride=stride) if stride else x
            return x.features

        torch.compiler.reset()
        run = torch.compile(model, backend="aot_eager", fullgraph=True)
        with mode():
            first, second = (sc.SparseTensor(*rows(), (8,), 1) for _ in range(2))
            run(first)
            with waits() as counted:
                y = run(second)
            assert_exact(y, model(second))
        return len(counted)

    assert waits_with(1) == waits_with(2) > 0


def test_keys_in_memory_that_a_graph_has_reused_are_confirmed():
    ops, grid = torch.ops.skimconv, [1, 8]
    keys = ops.sparse_keys(rows()[1], grid)
    keys.data.add_(1)  # as a compiled kernel writes
    found = ops.sparse_rows(ops.sparse_confirmed_keys(keys, grid), torch.tensor([4, 0]), grid)
    assert found.tolist() == [0, -1]
