"""What only a real device shows. These run with `--device cuda`."""

import pytest
import torch

import skimconv as sc
from models.networks import assert_same, encoder, patches
from support.cases import case
from support.compare import assert_exact
from support.reference import as_array

pytestmark = [pytest.mark.gpu_only, pytest.mark.usefixtures("triton")]
each_backend = pytest.mark.parametrize("name", ["triton", "auto"])

PROBLEM = case((24, 40), (3, 3), 32, 64, padding=1)


def test_tf32_is_less_exact_but_close(monkeypatch):
    operands = PROBLEM.randoms()
    expected, errors = PROBLEM.expected(*operands), []
    for is_allowed in False, True:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
        errors.append(abs(as_array(PROBLEM.run(*operands)) - expected).max() / abs(expected).max())
    assert errors[0] < 1e-5
    assert errors[1] < 5e-3
    assert torch.version.hip or errors[1] > 10 * errors[0]


@each_backend
def test_kernels_run_on_the_current_stream(name):
    x, weight, bias, mask = (each.cuda() for each in (*PROBLEM.integers(), PROBLEM.mask()))
    with sc.backend(name):
        expected, late = PROBLEM.check(x, weight, bias, mask=mask), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on any other stream would still read zeros
            y = PROBLEM.run(late.copy_(x), weight, bias, mask=mask)
    torch.cuda.synchronize()
    assert_exact(y, expected)


@each_backend
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_operands_on_a_device_that_is_not_current(name):
    with sc.backend(name), torch.device("cuda:1"):
        assert PROBLEM.check(mask=PROBLEM.mask()).device.index == 1
        PROBLEM.check_gradients(mask=PROBLEM.mask())
        x, weight, _ = PROBLEM.integers()
        with pytest.raises(ValueError, match=r"weight is on cuda:0.*cuda:1"):
            PROBLEM.run(x, weight.to("cuda:0"))
    assert torch.cuda.current_device() == 0


@each_backend
def test_a_graph_of_masked_is_replayed_on_other_masks(name):
    model, x, mask = encoder().cuda(), torch.randn(2, 3, 24, 40).cuda(), patches(2, 24, 40).cuda()
    part, graph = sc.Masked(model), torch.cuda.CUDAGraph()
    with sc.backend(name):
        for _ in range(2):
            part(x, mask=mask)
        with torch.cuda.graph(graph):
            y = part(x, mask=mask)
        part(x.repeat(1, 1, 2, 2))  # needs a larger arena
    for share in 0.02, 1, 0.4:
        x.normal_()
        mask.copy_(torch.rand(mask.shape) < share)
        graph.replay()
        assert_same(y, model(x) * mask[:, None])


@each_backend
def test_warm_wrappers_never_synchronise(name):
    model, x, mask = encoder().cuda(), torch.randn(2, 3, 24, 40).cuda(), patches(2, 24, 40).cuda()
    part, video = sc.Masked(model), sc.Stream(model, 0)
    try:
        for mode in "default", "default", "error":
            x, mask = x + mask[:, None], ~mask
            torch.cuda.set_sync_debug_mode(mode)
            with sc.backend(name):
                masked, streamed = part(x, mask=mask), video(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(masked, model(x) * mask[:, None])
    assert_same(streamed, model(x))
