"""The layers stand in for PyTorch's, and go on to four dimensions and more."""

import copy
import io
import pickle

import pytest
import torch

import skimconv as sc
from support import reference
from support.compare import assert_exact
from support.tensors import channels_last, random_mask

# Positional, so that PyTorch's order of arguments is tested too.
LIKE_PYTORCH = [
    ("Conv1d", (4, 6, 3)),
    ("Conv2d", (4, 6, (3, 2), 2, (1, 0), (1, 2), 2, False)),
    ("Conv2d", (4, 6, 3, 1, "same", 1, 1, True, "reflect")),
    ("Conv3d", (4, 2, 2, 1, 1, 1, 1, True, "circular", "cpu", torch.float64)),
    ("ConvTranspose1d", (4, 6, 3)),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, (1, 0), 2, True, 2)),
    ("ConvTranspose3d", (4, 2, 2, 2, 0, 0, 1, False)),
    ("MaxPool1d", (2,)),
    ("MaxPool2d", (3, 2, 1, 2, False, True)),
    ("MaxPool3d", ((2, 1, 3), None, 0, 1, True)),
    ("AvgPool1d", (3, 2, 1, True, False)),
    ("AvgPool2d", (2, None, 1, False, True, 3)),
    ("AvgPool3d", (2,)),
]


def twins(name, arguments):
    layers = []
    for module in sc.nn, torch.nn:
        torch.manual_seed(3)
        layers.append(getattr(module, name)(*arguments))
    return layers


@pytest.mark.parametrize(("name", "arguments"), LIKE_PYTORCH)
def test_attributes_and_initial_values_are_pytorchs(name, arguments):
    ours, theirs = twins(name, arguments)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for attribute, value in vars(theirs).items():
        if not attribute.startswith("_"):
            found = getattr(ours, attribute)
            assert value in (found, (found,)), attribute  # AvgPool1d alone makes tuples
    if "Conv" in name:
        assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(("name", "arguments"), LIKE_PYTORCH)
@pytest.mark.interpreted(every=5)
def test_results_and_gradients_are_pytorchs(name, arguments, backend):
    layers = twins(name, arguments)
    dtype = torch.float64 if torch.float64 in arguments else torch.float32
    x = torch.randn(2, 4, *(7, 6, 5)[: int(name[-2])], dtype=dtype, requires_grad=True)
    found = []
    for layer in layers:
        result = layer(x)
        y = result[0] if isinstance(result, tuple) else result
        gradients = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
        found.append((result, layer(x[0]), gradients))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.interpreted
def test_four_dimensions_with_a_mask(transposed, backend):
    options = {"stride": (1, 2, 1, 2), "padding": [(1, 0), 1, 0, (0, 1)]}
    layer = (sc.nn.ConvTranspose4d if transposed else sc.nn.Conv4d)(2, 3, 2, **options).double()
    x = torch.randn(2, 2, 3, 4, 3, 4, dtype=torch.float64)
    mask = random_mask(2, *layer(x).shape[2:])
    by_hand = reference.conv_transpose if transposed else reference.conv
    expected = torch.as_tensor(by_hand(x, layer.weight, layer.bias, **options, mask=mask))
    torch.testing.assert_close(layer(x, mask), expected)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AvgPool"])
def test_the_rank_comes_from_the_name_a_tuple_or_ndim(kind):
    generic, channels = getattr(sc.nn, kind), (2, 2) if "Conv" in kind else ()
    for rank in 1, 2, 3, 4:
        layer = getattr(sc.nn, f"{kind}{rank}d")(*channels, 2)
        assert (layer.ndim, isinstance(layer, generic)) == (rank, True)
    for layer in generic(*channels, (2,) * 5), generic(*channels, 2, ndim=5):
        assert (
            layer(torch.ones(2, *[2] * 5)).shape[1:] == (3 if kind == "ConvTranspose" else 1,) * 5
        )
    with pytest.raises(ValueError, match="pass ndim="):
        generic(*channels, 2)
    with pytest.raises(ValueError, match=f"ndim is 3, but a {kind}2d has 2"):
        getattr(sc.nn, f"{kind}2d")(*channels, 2, ndim=3)


def test_output_size(backend):
    ours, theirs = twins("ConvTranspose2d", (2, 3, 3, (2, 3), 1))
    x = torch.randn(1, 2, 4, 5)
    for size in (7, 13), [8, 15], torch.Size([1, 3, 8, 14]):
        torch.testing.assert_close(ours(x, size), theirs(x, size))
    mask = random_mask(8, 15)
    torch.testing.assert_close(ours(x, mask, output_size=(8, 15)), theirs(x, (8, 15)) * mask)
    same = sc.nn.ConvTranspose2d(2, 3, 3, 2, "same")
    assert same(x, output_size=(8, 11)).shape == (1, 3, 8, 11)
    with pytest.raises(ValueError, match=r"16 on spatial axis 1, .* from 13 to 15"):
        ours(x, output_size=(8, 16))
    with pytest.raises(ValueError, match=r"output_size is \[8\]"):
        ours(x, output_size=(8,))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("Conv2d", (4, 6, 3, 1, 0, 1, 4), ValueError, "groups is 4, but must divide out_channels"),
        ("Conv2d", (-1, 6, 3), ValueError, "in_channels is -1"),
        ("Conv2d", (4, 6, (3, 3, 3)), ValueError, r"kernel_size is \(3, 3, 3\)"),
        ("Conv2d", (4, 6, 3, 1, "some"), ValueError, "padding is 'some'"),
        ("Conv2d", (4, 6, 3, 1, 0, 1, 1, True, "wrap"), ValueError, "padding_mode is 'wrap'"),
        ("ConvTranspose1d", (4, 6, 3, 1, 0, 0, 1, True, 1, "reflect"), ValueError, "must be zeros"),
        ("ConvTranspose1d", (4, 6, 3, 1, 0, -1), ValueError, "output_padding is -1"),
        ("MaxPool2d", (2, 0), ValueError, "stride is 0"),
        ("MaxPool2d", (2.5,), TypeError, "kernel_size is 2.5"),
        ("AvgPool2d", (2, 2, 0, False, True, 0), ValueError, "divisor_override is 0"),
    ],
)
def test_bad_arguments_raise_when_the_layer_is_built(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(sc.nn, name)(*arguments)


def network():
    return torch.nn.Sequential(
        sc.nn.Conv4d(2, 4, 3, padding="same"),
        sc.nn.MaxPool4d(2),
        sc.nn.ConvTranspose(4, 2, 2, 2, ndim=4),
        sc.nn.AvgPool((2, 1, 1, 2)),
    )


def test_copies_are_equal_and_independent():
    model, x = network(), torch.randn(1, 2, 4, 4, 4, 4)
    expected, file = model(x), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    with torch.device("meta"):
        loaded = network()
    loaded.load_state_dict(torch.load(file), assign=True)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded
    model[0].weight.data.zero_()
    assert not torch.equal(model(x), expected)
    for other in copies:
        assert_exact(other(x), expected)


def test_compile_export_and_autocast():
    torch.compiler.reset()
    model, x = network(), torch.randn(1, 2, 4, 4, 4, 4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found = [torch.autograd.grad(run(x).sum(), model.parameters()) for run in (model, compiled)]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    with torch.autocast("cpu"):
        y = model(x)
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), model(x), rtol=0, atol=0.02)


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
def test_batch_norm_of_a_four_dimensional_map(arrange):
    layer, norm = sc.nn.Conv4d(2, 3, 2), torch.nn.BatchNorm1d(3, momentum=1)
    y = layer(arrange(torch.randn(2, 2, 3, 4, 3, 5)))
    found = norm(y.flatten(2)).view_as(y)
    variance, mean = torch.var_mean(y, (0, 2, 3, 4, 5), correction=0, keepdim=True)
    expected = (y - mean) / (variance + norm.eps).sqrt()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(norm.running_mean, mean.flatten())
    grad = torch.randn_like(y)
    gradients = [torch.autograd.grad(z, layer.weight, grad, True) for z in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
