"""What we hand to PyTorch takes its fast kernels, and avoids those that round or go wrong."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from support.algorithms import chosen, preferring
from support.compare import assert_exact
from support.tensors import channels_last, integers

pytestmark = pytest.mark.cpu_only
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs oneDNN's")
def test_a_transposed_layer_that_onednn_takes_is_not_widened():
    x, weight = (integers(*shape, dtype=torch.bfloat16) for shape in [(2, 4, 9, 9), (4, 6, 3, 3)])
    watched = mock.patch.object(torch, "convolution", wraps=torch.convolution)
    with sc.backend("torch"), watched as convolution:
        y = sc.conv_transpose(x, weight, stride=2)
    assert [each.args[0].dtype for each in convolution.call_args_list] == [torch.bfloat16]
    assert_exact(y, F.conv_transpose2d(x.double(), weight.double(), stride=2).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])
@pytest.mark.parametrize(
    ("channels", "size", "kernel", "stride", "padding"),
    [
        (17, (5, 1), (3, 3), (2, 2), (1, 1)),
        (17, (5, 2), (3, 3), (2, 3), (1, 1)),
        (17, (5, 3), (3, 3), (2, 4), (1, 1)),
        (1, (12, 4), (5, 4), (1, 2), (0, 0)),
        (1, (12, 1), (5, 5), (1, 2), (0, 2)),
        (1, (12, 7), (5, 5), (1, 3), (0, 0)),
        (2, (2, 2, 4), (4, 2, 1), (2, 1, 2), (3, 1, 0)),
        (2, (7, 2, 4), (7, 2, 1), (2, 1, 2), (3, 1, 0)),
        (2, (8, 2, 4), (7, 2, 1), (3, 1, 2), (4, 1, 0)),
        (8, (1, 3, 9), (3, 1, 4), (1, 2, 1), (2, 0, 2)),
        (8, (5, 1, 4), (2, 3, 1), (3, 2, 3), (0, 1, 0)),
    ],
    ids=str,
)
def test_short_axes(channels, size, kernel, stride, padding, transposed, dtype):
    """On AVX-512 PyTorch 2.13 errs on these in bfloat16, and on some errs or crashes in float32."""
    options = {"stride": stride, "padding": padding}
    x = integers(3, channels, *size, dtype=torch.float64)
    weight = integers(8, channels, *kernel, dtype=torch.float64)
    y = getattr(F, f"conv{len(size)}d")(x.requires_grad_(), weight.requires_grad_(), **options)
    y.backward(grad := integers(*y.shape, dtype=torch.float64))
    operands, expected, function = (x, weight, grad), (y, x.grad, weight.grad), sc.conv
    if transposed:
        operands, expected = (grad, weight, x), (x.grad, y, weight.grad)
        axes = zip(size, kernel, stride, padding, strict=True)
        options["output_padding"] = [(n + 2 * pad - k) % step for n, k, step, pad in axes]
        function = sc.conv_transpose
    x, weight, grad = (channels_last(each.detach().to(dtype)) for each in operands)
    with sc.backend("torch"):
        y = function(x.requires_grad_(), weight.requires_grad_(), **options)
        y.backward(grad)
    for found, wanted in zip((y, x.grad, weight.grad), expected, strict=True):
        assert_exact(found, wanted.to(dtype))


@pytest.mark.parametrize("is_sliced", [False, True])
def test_grouped_pointwise_gradient_of_one_strided_line(is_sliced):
    x, weight, grad = (
        torch.empty_strided(shape, strides, dtype=torch.float64).copy_(integers(*shape))
        for shape, strides in [
            ((2, 6, 1, 5), (30, 1, 30, 6)),
            ((6, 3, 1, 1), (3, 1, 3, 3)),
            ((2, 6, 1, 5), (30, 1, 30, 6)),
        ]
    )
    expected = torch.einsum("ngop,ngip->goi", grad.reshape(2, 2, 3, 5), x.reshape(2, 2, 3, 5))
    x, stride = (x[:, :, ::2], 1) if is_sliced else (x, (2, 1))
    with sc.backend("torch"):
        sc.conv(x, weight.requires_grad_(), stride=stride, groups=2).backward(grad)
    assert_exact(weight.grad, expected.reshape(weight.shape))


def test_gradient_of_a_weight_with_an_unusual_stride_on_an_axis_of_one():
    x, plain = channels_last(integers(1, 4, 7, 7)), integers(8, 4, 5, 1).requires_grad_()
    weight = torch.empty_strided(plain.shape, (20, 1, 4, 20)).copy_(plain.detach())
    F.conv2d(x.contiguous(), plain).sum().backward()
    with sc.backend("torch"):
        sc.conv(x, weight.requires_grad_()).sum().backward()
    assert_exact(weight.grad, plain.grad)


@each_dtype
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_matrix_product_rounds_once(is_pruned, is_masked, batch, dtype):
    x = integers(batch, 7, 301, dtype=dtype, most=60).mT / 64
    weight = integers(5, 301, 1, dtype=dtype, most=60)
    mask = torch.rand(batch, 7) < 0.6 if is_masked else None
    expected = F.conv1d(x.double(), weight.double()).to(dtype)
    with preferring("torch_linear"), chosen() as names:
        y = sc.conv(x, sc.PrunedWeight.from_dense(weight) if is_pruned else weight, mask=mask)
    assert names == ["densified(torch_linear)" if is_pruned else "torch_linear"]
    assert_exact(y, expected * mask[:, None] if is_masked else expected)


@each_dtype
def test_a_matrix_product_in_a_model_has_its_bias_and_activation(dtype):
    model = nn.Sequential(nn.Conv1d(6, 5, 1), nn.ReLU()).to(dtype).eval().requires_grad_(False)
    for each in model.parameters():
        each.copy_(integers(*each.shape))
    x, mask = integers(2, 9, 6, dtype=dtype).mT, torch.arange(9) % 3 > 0
    expected = model(x)
    with preferring("torch_linear"):
        assert sc.profile(model, x).layers[0].algorithm == "torch_linear"
        assert_exact(sc.optimize(model)(x), expected)
        assert_exact(sc.Masked(model)(x.masked_fill_(~mask, math.nan), mask=mask), expected * mask)
