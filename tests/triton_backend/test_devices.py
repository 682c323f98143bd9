"""Where the backend runs, what it says where it cannot, and how it launches. Cards are mocks."""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import skimconv as sc
from pruned.cases import pruned_case
from skimconv import select
from skimconv.backends import triton as package
from sparse.checks import random_sparse
from support.cases import case
from support.process import run_python
from support.tensors import integers
from triton_backend.watching import launches, module

pytestmark = pytest.mark.cpu_only

PROBLEM = case((5,), (3,))
GPU = torch.device("cuda", 1)


@pytest.fixture(autouse=True)
def _forgetting_obstacles():
    package.obstacle.cache_clear()
    yield
    package.obstacle.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """Linux with an A100 and a Triton that compiles, for a test to change."""
    driver = SimpleNamespace(get_current_target=mock.Mock())
    triton = SimpleNamespace(
        __version__="3.6.0+git1",
        __spec__=importlib.util.spec_from_loader("triton", None),
        knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=False)),
        runtime=SimpleNamespace(driver=SimpleNamespace(active=driver)),
    )
    card = SimpleNamespace(major=8, minor=0, gcnArchName="")
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(package, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", {GPU: card}.get)
    monkeypatch.setattr(torch.version, "hip", None)
    return SimpleNamespace(triton=triton, card=card, driver=driver)


def check_refused(device, reason):
    x = SimpleNamespace(device=device, is_cpu=False)
    assert select.selector_for(x, "auto") is select.ANY_DEVICE
    with pytest.raises(ValueError, match=f'x is on {device}, where the "triton".*{reason}'):
        select.selector_for(x, "triton")


def check_accepted():
    x = SimpleNamespace(device=GPU, is_cpu=False)
    with mock.patch.object(select, "_gpu") as gpu:  # whose kernels would import the mock of Triton
        assert {select.selector_for(x, name) for name in ("auto", "triton")} == {gpu.return_value}
    assert gpu.call_args_list == [mock.call(is_forced=False), mock.call(is_forced=True)]


def test_importing_and_using_the_cpu_need_no_triton():
    code = """
        import sys, torch, skimconv as sc
        sc.max_pool(sc.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 2), mask=torch.ones(3)), 2)
        print("triton" in sys.modules)
    """
    assert run_python(code).strip() == "False"


def test_without_triton(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    check_refused(GPU, "Triton is not installed")
    with sc.backend("triton"), pytest.raises(ValueError, match="pip install triton"):
        PROBLEM.check()


def test_an_old_triton(machine):
    machine.triton.__version__ = "3.5.1"
    check_refused(GPU, r"3\.6 or newer, not 3\.5\.1")
    with sc.backend("triton"), pytest.raises(ValueError, match=r"3\.6 or newer"):
        PROBLEM.check()


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0", "4.0.0rc1"])
def test_versions_compare_as_numbers(version, machine):
    machine.triton.__version__ = version
    check_accepted()


def test_cpu_tensors_need_the_interpreter(machine):
    with sc.backend("triton"), pytest.raises(ValueError, match=r"x is on cpu.*TRITON_INTERPRET=1"):
        PROBLEM.check()


@pytest.mark.parametrize(("major", "minor"), [(6, 1), (7, 5), (8, 0), (9, 0), (12, 0)])
def test_nvidia_cards(major, minor, machine):
    machine.card.major, machine.card.minor = major, minor
    if major < 8:
        check_refused(GPU, f"sm_80 or newer, not sm_{major}{minor}")
    else:
        check_accepted()


@pytest.mark.parametrize(
    ("name", "is_known"),
    [("gfx906", False), ("gfx1030", False), ("gfx942:sramecc+:xnack-", True), ("gfx1100", True)],
)
def test_amd_cards(name, is_known, machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    machine.card.gcnArchName = name
    if is_known:
        check_accepted()
    else:
        check_refused(GPU, f"does not support {name}")


def test_windows(machine):
    package.sys.platform = "win32"
    check_refused(GPU, "Linux only")


def test_apple(machine):
    check_refused(torch.device("mps"), "CUDA and ROCm devices only")


def test_a_container_without_a_c_compiler(machine):
    machine.driver.get_current_target.side_effect = RuntimeError("no C compiler")
    check_refused(GPU, "cannot start: no C compiler")


@pytest.mark.parametrize("current", [0, 1])
def test_a_kernel_runs_on_the_device_of_its_operands(current, triton, monkeypatch):
    launch, devices, calls = module("launch"), [current], []

    class Compiled:
        arg_names = ("size",)

        def warmup(self, grid, **_):
            return {grid: lambda size: calls.append((devices[-1], grid, size))}

    @contextlib.contextmanager
    def switched(device):
        devices.append(device.index)
        yield
        devices.pop()

    monkeypatch.setattr(launch, "triton", SimpleNamespace(JITFunction=Compiled))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: devices[-1])
    monkeypatch.setattr(torch.cuda, "device", switched)
    for programs in 0, 70_000:
        launch.launch(Compiled(), programs, GPU, size=3)
    assert (calls, devices) == ([(1, (70_000, 1, 1), 3)], [current])


@pytest.mark.parametrize("name", ["weight", "bias", "mask", "out"])
@pytest.mark.parametrize("problem", [PROBLEM, pruned_case((5,), (3,))], ids=["dense", "pruned"])
def test_operands_on_different_devices(problem, name, triton):
    x, weight, bias = problem.integers()
    out = torch.zeros(problem.output_shape)
    given = {"weight": weight, "bias": bias, "mask": problem.mask(), "out": out}
    given[name] = given[name].to("meta")
    with launches() as seen, pytest.raises(ValueError, match=f"{name} is on meta.*cpu"):
        problem.run(x, given.pop("weight"), **given)
    assert not seen


def test_sparse_input_and_blocks_on_different_devices(triton):
    with pytest.raises(ValueError, match=r"weight is on meta.*cpu"):
        sc.conv(random_sparse((5,), 2), integers(2, 2, 3).to("meta"))
    with pytest.raises(ValueError, match=r"stack is on meta.*cpu"):
        sc.Blocks(torch.ones(4), 2, 0).scatter(integers(2, 3, 2).to("meta"), integers(1, 3, 4))


def test_an_empty_batch_launches_nothing(triton):
    x, weight = torch.empty(0, 2, 6, requires_grad=True), integers(2, 2, 3).requires_grad_()
    with launches() as seen:
        y = sc.max_pool(sc.conv(x, weight, mask=torch.ones(4)), 2)
        y.sum().backward()
    assert (y.shape, weight.grad.any(), seen) == ((0, 2, 2), False, [])
