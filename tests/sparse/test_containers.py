"""PyTorch's tools reach the tensor inside each of our objects."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import skimconv as sc
from skimconv.compat import spconv
from sparse import ddp_outputs
from sparse.checks import random_sparse
from support.process import needs_gloo, run_two_ranks


def sparse():
    return random_sparse((5, 6), 2)


def drop_in(kind=spconv.SparseConvTensor):
    x = sparse()
    return kind(x.features, x.coords.int(), x.spatial_shape, x.batch_size)


def pruned():
    return sc.PrunedWeight.from_dense(torch.randn(2, 2, 3, 3).relu())


class Derived(spconv.SparseConvTensor):
    pass


def convolved_sparse(x):
    return sc.conv(x, torch.ones(2, 2, 3, 3, dtype=x.dtype), stride=2).features


def convolved_drop_in(x):
    return spconv.SparseAvgPool2d(3)(x).features


def convolved_pruned(weight):
    return sc.conv(torch.ones(1, 2, 4, 4, dtype=weight.dtype), weight)


class Kind(NamedTuple):
    make: Callable
    leaf: str
    indices: str
    dense: Callable
    linear: Callable  # goes through the kernels


KINDS = {
    "SparseTensor": Kind(sparse, "features", "coords", sc.SparseTensor.to_dense, convolved_sparse),
    "SparseConvTensor": Kind(drop_in, "features", "indices", Derived.dense, convolved_drop_in),
    "subclass": Kind(
        lambda: drop_in(Derived), "features", "indices", Derived.dense, convolved_drop_in
    ),
    "PrunedWeight": Kind(pruned, "values", "indices", sc.PrunedWeight.to_dense, convolved_pruned),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def test_the_only_leaf_has_its_public_name(kind):
    tree = {"out": [kind.make()]}
    ((path, leaf),) = pytree.tree_leaves_with_path(tree)
    assert leaf is getattr(tree["out"][0], kind.leaf) is pytree.key_get(tree, path)
    assert pytree.keystr(path) == f"['out'][0].{kind.leaf}"


def test_a_map_changes_values_and_dtype_but_no_index(kind):
    x = kind.make()
    expected = kind.linear(x).double() * 2
    y = pytree.tree_map(lambda leaf: leaf.double() * 2, x)
    assert type(y) is type(x)
    assert_close(kind.dense(y), kind.dense(x).double() * 2)
    assert_close(kind.linear(y), expected, rtol=1e-5, atol=1e-5)


def test_indices_follow_the_leaf_to_another_device(kind):
    x = kind.make()
    assert getattr(pytree.tree_map(lambda leaf: leaf.to("meta"), x), kind.indices).is_meta
    assert not getattr(x, kind.indices).is_meta


def test_the_keys_of_earlier_layers_follow_too():
    y = spconv.SparseConv2d(2, 2, 3, 2, indice_key="down")(drop_in())
    entry = pytree.tree_map(lambda leaf: leaf.to("meta"), y).indice_dict["down"]
    assert entry.indices.is_meta
    assert entry.source.sites.coords.is_meta
    assert not y.indice_dict["down"].indices.is_meta


def test_maps_and_keys_are_shared():
    x, weight = sparse(), pruned()
    assert pytree.tree_map(torch.neg, x).sites is x.sites
    assert pytree.tree_map(torch.neg, weight).pattern is weight.pattern
    coarse = spconv.SparseConv2d(2, 2, 3, 2, indice_key="down")(drop_in())
    coarse.note = "a program's own"
    copy, up = pytree.tree_map(torch.clone, coarse), spconv.SparseInverseConv2d(2, 2, 3, "down")
    assert (copy._known, copy.note) == (coarse._known, coarse.note)
    assert_close(up(copy).dense(), up(coarse).dense())


def test_two_trees_match_only_at_equal_indices(kind):
    x, other = kind.make(), kind.make()
    torch.manual_seed(0)
    assert_close(kind.dense(pytree.tree_map(torch.add, x, kind.make())), 2 * kind.dense(x))
    with pytest.raises(ValueError, match="mismatch"):
        pytree.tree_map(torch.add, x, other)


def test_anything_may_stand_for_the_leaf_but_is_not_computed_with(kind):
    x = kind.make()
    assert "'anything'" in repr(pytree.tree_map(lambda _: "anything", x))
    for use in kind.dense, kind.linear:
        with pytest.raises(ValueError, match=r"(features|values) has"):
            use(pytree.tree_map(lambda leaf: leaf[:1], x))


def test_as_a_dataclass(kind):
    """Sharded training and mixed precision rebuild a model's arguments and results this way."""
    x = kind.make()
    fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    y = dataclasses.replace(x, **{**fields, kind.leaf: -fields[kind.leaf]})
    assert_close(kind.dense(y), -kind.dense(x))
    with pytest.raises((AttributeError, ValueError)):
        setattr(y, kind.leaf, None)


def test_function_transforms_take_and_return_one(kind):
    x = kind.make()
    leaves, spec = pytree.tree_flatten(x)
    recorded = pytree.tree_map(lambda leaf: leaf.clone().requires_grad_(), x)
    gradient = torch.func.grad(lambda x: kind.linear(x).square().sum())(x)
    kind.linear(recorded).square().sum().backward()  # on what the transform left in the caches
    assert_close(getattr(gradient, kind.leaf), getattr(recorded, kind.leaf).grad)
    assert_close(torch.func.jvp(kind.linear, (x,), (x,))[1], kind.linear(x))
    scales = torch.tensor([1.0, 3.0])
    scaled = torch.vmap(lambda scale: spec.unflatten([leaves[0] * scale]))(scales)
    assert_close(getattr(scaled, kind.leaf), torch.stack([leaves[0], 3 * leaves[0]]))


def test_compiled_code_maps_over_one(kind):
    x = kind.make()
    torch.compiler.reset()
    run = torch.compile(lambda x: kind.linear(pytree.tree_map(torch.neg, x)), backend="aot_eager")
    for each in x, kind.make():
        assert_close(run(each), -kind.linear(each))


def test_a_pruned_weight_goes_through_a_transform_in_one_graph():
    x, weight = torch.randn(1, 2, 4, 4), pruned()
    gradient = torch.func.grad(lambda x, weight: (x.sum() * weight.values).sum())
    torch.compiler.reset()
    try:
        torch.compile(lambda x: x + len({**vars(weight)}), backend="eager", fullgraph=True)(x)
    except torch._dynamo.exc.Unsupported:
        pytest.skip("this PyTorch cannot compile code that copies an object's attributes")
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, weight), gradient(x, weight))


def test_an_export_holds_for_its_own_sites_and_leaves_them_usable():
    class Positioned(nn.Module):
        def forward(self, x):
            return x.features + x.coords[:, 1:]

    x = sparse()
    exported = torch.export.export(Positioned(), (x,)).module()
    assert type(x.coords) is torch.Tensor
    assert_close(exported(-x), Positioned()(-x))
    with pytest.raises(ValueError, match="tree spec"):
        exported(sparse())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_the_drop_in(reentrant):
    """The reentrant form sees only plain tensors, so it is given the features."""
    x = drop_in()
    x.features.requires_grad_()
    model = spconv.SparseSequential(
        spconv.SparseConv2d(2, 4, 3, 2, indice_key="down"),
        nn.Tanh(),
        spconv.SparseInverseConv2d(4, 2, 3, "down"),
    )

    def on_features(features):
        return model(x.replace_feature(features)).features

    def gradients(features):
        model.zero_grad()
        x.features.grad = None
        features.square().sum().backward()
        return [each.grad for each in (x.features, *model.parameters())]

    if reentrant:
        found = checkpoint(on_features, x.features, use_reentrant=True)
    else:
        found = checkpoint(model, x, use_reentrant=False).features
    assert_close(gradients(found), gradients(model(x).features))


@needs_gloo
def test_two_processes_average_their_gradients_in_every_mode(tmp_path):
    expected = ddp_outputs.each_case(ddp_outputs.averaged_here)
    for found in run_two_ranks(ddp_outputs.__file__, tmp_path):
        assert_close(found, expected)
