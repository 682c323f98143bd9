"""When kernels are built, and the switch that shows them."""

import itertools
import json
import random

import pytest
import torch

from llvm.steering import forcing
from skimconv.jit.kernel import statistics
from support.cases import case
from support.kernels import check_kernel, new_kernel
from support.process import run_python
from support.tensors import channels_last, random_mask


@pytest.mark.parametrize("lay_out", [channels_last, torch.Tensor.contiguous])
def test_new_masks_and_sizes_build_nothing_after_warm_up(lay_out):
    layer = case((), (3, 3), 16, 32, padding=1)
    weight, bias = (torch.randn(shape, requires_grad=True) for shape in layer.shapes[1:])

    def step(batch, height, width, share):
        x = lay_out(torch.randn(batch, 16, height, width)).requires_grad_()
        y = layer.run(x, weight, bias, mask=random_mask(batch, height, width, share=share))
        y.backward(y.detach())

    for name, share in itertools.product(["direct", "winograd_2x2"], [0.02, 0.8, 1]):
        for names in (name,), (f"channels_last({name})", name):  # any of which a size may choose
            with forcing(*names):
                step(2, 32, 32, share)
    built, draw = statistics["built"], random.Random(0)
    assert built > 0
    for _ in range(200):
        step(draw.randint(1, 3), draw.randint(2, 70), draw.randint(2, 70), draw.random() ** 2)
    assert statistics["built"] == built


def test_a_second_process_compiles_nothing_and_gives_the_same_bits(tmp_path):
    code = """
        import hashlib, json, torch, skimconv as sc
        from skimconv.jit.kernel import statistics

        torch.manual_seed(0)
        torch.set_num_threads(2)
        x, weight = torch.randn(2, 8, 60, 60), torch.randn(16, 8, 3, 3, requires_grad=True)
        with sc.backend("llvm"):
            y = sc.conv(x, weight, mask=torch.rand(58, 58) < 0.5)
        y.backward(y.detach())
        bits = hashlib.sha256(y.detach().numpy().tobytes() + weight.grad.numpy().tobytes())
        print(json.dumps([bits.hexdigest(), statistics["built"], statistics["compiled"]]))
    """
    cold, warm = (
        json.loads(run_python(code, SKIMCONV_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed))
        for seed in "12"
    )
    bits, built, compiled = cold
    assert built == compiled > 0
    assert warm == [bits, built, 0]


@pytest.mark.parametrize("setting", ["1", "add", "direct,add"])
def test_debug_shows_the_code_once_and_the_plan_of_each_launch(setting, monkeypatch, capsys):
    monkeypatch.setenv("SKIMCONV_DEBUG", setting)
    add = new_kernel()
    check_kernel(add, 7)
    check_kernel(add, 7)
    printed = capsys.readouterr()
    assert printed.out == ""
    ir, assembly, *plans = printed.err.split("---- ")[1:]
    assert ir.startswith("IR of add(7)")
    assert "define void @skimconv_kernel" in ir
    assert assembly.startswith("assembly of add(7)")
    assert "skimconv_kernel:" in assembly
    assert len(plans) == 2
    assert all(plan.startswith("plan of add(7)") and "5 tasks" in plan for plan in plans)


@pytest.mark.parametrize("setting", ["", "0", "direct", "ad"])
def test_debug_is_silent_about_other_kernels(setting, monkeypatch, capsys):
    monkeypatch.setenv("SKIMCONV_DEBUG", setting)
    check_kernel(new_kernel(), 7)
    assert capsys.readouterr() == ("", "")
