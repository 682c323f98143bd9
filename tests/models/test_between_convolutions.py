"""Views, concatenations and other operations between convolutions, in unusual combinations."""

import pytest
import torch
from torch import cat, nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

each_wrapper = pytest.mark.parametrize("wrap", [sc.optimize, sc.Masked, sc.Stream])


def shared_parts(x, y, conv):
    z = conv(y)
    lists = [y, z], [y, z, x], [z, y], [y, y], [cat([y, z], 1), y]
    return [*(cat(each, 1).relu() for each in lists), cat([y, z], 0), cat([y.mT, z], 3)]


def slices_as_residuals(x, y, conv):
    z = cat([y, conv(y)], 1)
    return [conv(x) + z[:, 4:12], conv(y) + z[:, ::2], conv(x) + y[:1].expand_as(y)]


def partial_writes(x, y, conv):
    y[:, 0], y[0, :, 2], y[:, 4:6] = y[:, 1], 1, x[0, 0, 0, 0]
    y[..., ::2] *= 2
    y.mT[:, :, 1] += x[:, :, 0]
    return [conv(y), y]


def repeated_elements(x, y, conv):
    z = y[:, :, :1].expand_as(y)
    return [conv(z), F.max_pool2d(z, 2), F.group_norm(z, 2), z.softmax(2), z.reshape(2, -1)]


def without_axes_or_elements(x, y, conv):
    means, empty = torch.stack([y.mean(), x.mean()]), y[:, :0]
    return [means, y * x.mean().double(), cat([empty, y], 1), empty.sum(1), conv(y[:0])]


def conjugated(x, y, conv):
    return [torch.view_as_real(torch.complex(x, y).conj().clone())]


@each_wrapper
@pytest.mark.parametrize("name", ["auto", "torch"])
@pytest.mark.parametrize(
    "function",
    [
        *(shared_parts, slices_as_residuals, partial_writes, repeated_elements),
        *(without_axes_or_elements, conjugated),
    ],
)
def test_results_are_the_models(function, name, wrap):
    layers = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
    model = ready(Lambda(lambda x, first, conv: function(x, first(x), conv), *layers))
    wrapped, x = wrap(model), torch.randn(2, 8, 10, 10)
    for _ in range(2):
        x[:, :, 2:4, 3:5] += 1
        with sc.backend(name):
            torch.testing.assert_close(wrapped(x), model(x), rtol=1e-4, atol=1e-4)


@each_wrapper
def test_padding_reads_no_number_from_the_device(wrap):
    model = Lambda(lambda x: F.pad(x, (1, 2), value=0.5)).eval()
    assert wrap(model)(torch.empty(1, 2, 3, 4, device="meta")).shape == (1, 2, 3, 7)


def test_a_kernel_that_only_the_given_strides_allow_gets_a_buffer():
    """The reduced axes are adjacent here, but would not be in a channels-last map."""
    model, x = Lambda(lambda x: x.mean((1, 2)).tanh()).eval(), torch.randn(2, 3, 9, 16)
    assert_same(sc.optimize(model)(x), model(x))


@pytest.mark.parametrize("padding", [0, 1])
def test_a_formula_without_a_kernel_does_not_take_the_next_layers_region(padding, llvm):
    def function(x, conv):
        return conv((x.double() + x.bfloat16()).float())

    model, x = ready(Lambda(function, nn.Conv2d(4, 4, 3, padding=padding))), torch.randn(1, 4, 9, 9)
    mask = torch.eye(7 + 2 * padding, dtype=torch.bool)
    assert_same(sc.Masked(model)(x, mask=mask), model(x) * mask)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_separable_block_at_the_input_computes_its_halo(stride):
    layers = nn.Conv2d(16, 64, 1), nn.Conv2d(64, 64, 3, stride, 1, groups=64), nn.Conv2d(64, 16, 1)
    model = ready(nn.Sequential(*layers))
    x = torch.randn(1, 16, 32, 32).contiguous(memory_format=torch.channels_last)
    mask = torch.eye(32 // stride, dtype=torch.bool)
    assert_same(sc.Masked(model)(x, mask=mask), model(x) * mask)


@pytest.mark.interpreted
def test_bounds_that_cross_give_the_upper_one(backend):
    model, x = Lambda(lambda x: x.clamp(1, -1)).eval(), torch.randn(1, 2, 3, 4)
    assert torch.equal(sc.optimize(model)(x), model(x))


def shuffle_unit(x, stem, *branch):
    y = stem(x)
    batch, channels, height, width = y.shape
    halves = y.reshape(batch * channels // 2, 2, -1).permute(1, 0, 2)
    kept, taken = halves.reshape(2, batch, -1, height, width)
    return cat([kept, nn.Sequential(*branch)(taken)], 1)


@pytest.mark.parametrize("batch", [1, 3])
def test_convolutions_are_joined_after_a_channel_shuffle(batch, llvm):
    branch = nn.Conv2d(48, 48, 1), nn.Conv2d(48, 48, 3, 1, 1, groups=48), nn.Conv2d(48, 48, 1)
    model, x = (
        ready(Lambda(shuffle_unit, nn.Conv2d(3, 96, 1), *branch)),
        torch.rand(batch, 3, 40, 40),
    )
    assert_same(sc.optimize(model)(x), model(x))
    assert "separable" in [each.algorithm for each in sc.profile(model, x, repeats=1).layers]
