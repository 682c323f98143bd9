"""What is handed to PyTorch in 16 bits stays in them, wherever that loses no precision."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from support.algorithms import chosen, preferring
from support.compare import assert_exact
from support.tensors import integers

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


@each_dtype
@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])
@pytest.mark.parametrize(("width", "stride"), [(1, 2), (1, 3), (2, 3), (3, 4)])
def test_the_weight_gradient_of_lines_shorter_than_their_stride(width, stride, transposed, dtype):
    """PyTorch 2.13's own is garbage in bfloat16 on AVX-512."""
    x, weight, grad = integers(3, 17, 5, width), integers(8, 17, 3, 3), integers(3, 8, 3, 1)
    options = {"stride": (2, stride), "padding": 1}
    F.conv2d(x, weight.requires_grad_(), **options).backward(grad)
    x, narrow, grad = (each.detach().to(dtype) for each in (x, weight, grad))
    narrow.requires_grad_()
    with sc.backend("torch"):
        if transposed:
            sc.conv_transpose(grad, narrow, output_padding=(0, width - 1), **options).backward(x)
        else:
            sc.conv(x, narrow, **options).backward(grad)
    assert_exact(narrow.grad, weight.grad.to(dtype))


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
