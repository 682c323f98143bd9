"""The scatter kernel has no epilogue of its own, so its plan must add what was fused."""

from unittest import mock

import pytest
import torch
from torch import nn

import skimconv as sc
from skimconv.backends.llvm.scatter import Scatter
from skimconv.core.activation import IDENTITY
from support.algorithms import preferring
from support.compare import assert_exact
from support.tensors import DTYPES, channels_last, integers


class Block(nn.Module):
    def __init__(self, kind, activation, adds):
        super().__init__()
        self.conv, self.activation, self.adds = kind(6, 6, 3, padding=1), activation, adds
        with torch.no_grad():
            self.conv.weight.copy_(integers(6, 6, 3, 3) * (torch.rand(6, 6, 3, 3) < 0.2))
            self.conv.bias.copy_(integers(6))

    def forward(self, x):
        return self.activation(self.conv(x) + x if self.adds else self.conv(x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("activation", "adds"),
    [(nn.ReLU(), False), (nn.Identity(), True), (nn.LeakyReLU(0.25), True)],
    ids=["activation", "residual", "both"],
)
def test_activation_and_residual(activation, adds, kind, dtype, llvm):
    model = Block(kind, activation, adds).to(dtype).eval()
    spied = mock.patch.object(Scatter, "run", autospec=True, side_effect=Scatter.run)
    with preferring("scatter"), spied as run:
        fast = sc.optimize(model)
        for lay_out in torch.Tensor.contiguous, channels_last:
            x = lay_out(integers(2, 6, 7, 9, dtype=dtype))
            given, out = x.clone(), torch.full_like(x, torch.nan)
            assert_exact(fast(x), model(x))
            fast(x, out=out)
            assert_exact(out, model(x))
            assert_exact(x, given)
    problems = [call.args[0].problem for call in run.call_args_list]
    fused = {(each.activation != IDENTITY, each.has_residual) for each in problems}
    assert fused == {(not isinstance(activation, nn.Identity), adds)}
