"""When a kernel cannot be built, "auto" warns once and uses PyTorch, and "llvm" raises."""

import contextlib
import dataclasses
import itertools
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import skimconv as sc
from skimconv import cli, select
from skimconv.core.failure import KernelError
from skimconv.jit import compiler
from skimconv.jit.kernel import Launch, kernel
from support.kernels import check_kernel, new_kernel
from support.process import run_python

WARNING = "skimconv falls back to plain PyTorch on the CPU, since "


@contextlib.contextmanager
def only_some_kernels(count):
    """As in a new process, in which only the first `count` variants can be built."""
    built, refused = [], []

    def guarded(method, variant_of):
        def call(self, *arguments):
            if (variant := variant_of(self, *arguments)) not in built:
                if len(built) == count:
                    refused.append(variant)
                    raise KernelError("no more kernels")
                built.append(variant)
            return method(self, *arguments)

        return call

    with (
        mock.patch.object(Launch, "__init__", guarded(Launch.__init__, lambda _, one, __: one)),
        mock.patch.object(Launch, "on", guarded(Launch.on, lambda self, *_: self._variant)),
        mock.patch.object(select, "CPU", dataclasses.replace(select.CPU)),
        mock.patch.object(select, "_given_up", set()),
    ):
        yield refused


def box(size, start, stop):
    mask = torch.zeros(size, size, dtype=torch.bool)
    mask[start:stop, start:stop] = True
    return mask


def with_gradients(y, *leaves):
    return y, *torch.autograd.grad(y.square().mean(), leaves)


def network():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Conv2d(32, 32, 5, padding=2, groups=32),
    )
    prune.l1_unstructured(model[3], "weight", 0.95)
    return model.eval()


def frames():
    first = torch.rand(1, 3, 64, 64)
    return [first + box(64, *ends) for ends in ((0, 0), (2, 5), (9, 14), (0, 60), (1, 61))]


def single_calls():
    x, weight = torch.rand(1, 32, 48, 48), torch.rand(32, 32, 3, 3) / 100
    masks = box(48, 0, 0), torch.rand(48, 48) < 0.02, box(48, 4, 20), box(48, 0, 40)

    def run():
        into = [sc.conv(x, weight, padding=1, mask=mask, out=x.clone()) for mask in masks[::-1]]
        return into, [sc.conv(x, weight, padding=1, mask=mask) for mask in masks]

    return run


def converted_layers():
    model, x = sc.convert(network()), torch.rand(2, 3, 32, 32, requires_grad=True)
    return lambda: with_gradients(sc.avg_pool(model(x), 3, dilation=2), x, *model.parameters())


def blocks():
    x = torch.rand(1, 4, 16, 16, requires_grad=True)

    def run():
        tiles = sc.Blocks(box(16, 3, 9), 4, 0)
        added = tiles.scatter(tiles.gather(x.detach()), x.detach().clone(), add=True, inplace=True)
        return added, with_gradients(tiles.scatter(2 * tiles.gather(x), x), x)

    return run


def sparse_input():
    coords = F.pad((torch.rand(12, 12) < 0.3).nonzero(), (1, 0))
    features, weight = torch.rand(len(coords), 8), torch.rand(8, 8, 3, 3)
    leaves = features.requires_grad_(), weight.requires_grad_()
    pruned = sc.PrunedWeight.from_dense(torch.eye(8).flip(0)[:, :, None, None].detach())

    def run():
        x = sc.conv(sc.SparseTensor(features, coords, (12, 12)), weight, stride=2, padding=1)
        y = sc.avg_pool(sc.max_pool(sc.conv(x, pruned), 2), 2, 1)
        return with_gradients(y.features, *leaves)

    return run


class SparseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = sc.nn.SubmanifoldConv2d(8, 8, 3), nn.BatchNorm1d(8)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return F.relu(self.norm(self.conv(x).features) + x.features)


def sparse_model():
    model, coords = SparseBlock().eval(), F.pad((torch.rand(12, 12) < 0.3).nonzero(), (1, 0))
    features = torch.rand(len(coords), 8)

    def run():
        fast = sc.optimize(model)
        return [fast(sc.SparseTensor(features, coords, (12, 12))) for _ in range(2)]

    return run


def optimized():
    model, x, out = network(), torch.rand(4, 3, 32, 32), torch.rand(4, 32, 16, 16)
    return lambda: sc.optimize(model)(x, out=out.clone())


def masked():
    model, x, out = network(), torch.rand(1, 3, 64, 64), torch.rand(1, 32, 32, 32)

    def run():
        part = sc.Masked(model)
        return [part(x, mask=box(32, 0, stop), out=out.clone()) for stop in (31, 2, 12)]

    return run


def streamed():
    model, video = network(), frames()

    def run():
        stream, out = sc.Stream(model, 0.0), torch.zeros(1, 32, 32, 32)
        return [stream(frame, out=out).clone() for frame in video]

    return run


class Counting(nn.Module):
    """It cannot be captured whole, and would show it if its own code ran twice."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = network(), 0

    def forward(self, x):
        self.calls += 1
        return self.body(x) * self.calls


def streamed_in_parts():
    model, video = Counting().eval(), frames()[:3]

    def run():
        stream = sc.Stream(model, 0.0)
        return [*map(stream, video)]

    return run


def profiled_and_tuned():
    model, video = network()[:2].eval(), frames()[:3]

    def run():
        stream = sc.Stream(model, 0.0)
        stream(video[0])
        assert sc.profile(stream, video[1], repeats=1).layers
        stream.tune(video, 0.0)
        return stream(video[2])

    return run


CASES = [single_calls, converted_layers, blocks, sparse_input, sparse_model, optimized, masked]
CASES += [streamed, streamed_in_parts, profiled_and_tuned]


@pytest.mark.parametrize("make", CASES)
def test_whichever_kernel_fails_the_results_are_right_and_there_is_one_warning(make):
    run = make()
    with sc.backend("torch"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cannot be captured")
        expected = run()
    for count in itertools.count():
        with only_some_kernels(count) as refused, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
        told = [str(each.message) for each in caught if WARNING in str(each.message)]
        assert told == [f"{WARNING}no more kernels"] * bool(refused)
        if not refused:
            break
    assert count


@pytest.mark.parametrize("make", CASES)
def test_a_forced_backend_raises_and_leaves_auto_its_kernels(make):
    with only_some_kernels(0):
        with sc.backend("llvm"), pytest.raises(RuntimeError, match='"llvm", but no more kernels'):
            make()()
        assert select.selector_for(torch.empty(0)) is select.CPU


@pytest.mark.parametrize(
    "x", [torch.rand(1, 4, 6), sc.SparseTensor.from_dense(torch.rand(1, 4, 6))]
)
def test_a_backward_pass_stays_forced(x):
    with sc.backend("llvm"):
        y = sc.conv(x, torch.rand(4, 4, 3, requires_grad=True))
    with only_some_kernels(0), pytest.raises(RuntimeError, match='backend is "llvm", but'):
        getattr(y, "features", y).sum().backward()


def test_the_demo_says_in_one_line_that_it_has_no_kernels(capsys):
    with only_some_kernels(0):
        assert cli.main(["demo", "--only", "pruned"]) == 1
    assert capsys.readouterr().err == "skimconv: error: no more kernels\n"


def test_llvm_rejecting_a_kernel_is_a_kernel_error_but_a_fault_in_its_generator_is_not():
    with pytest.raises(KernelError, match=r"(?s)cannot compile a kernel.*nonsense"):
        kernel(lambda b: b.code.do("nonsense"))()
    with pytest.raises(AttributeError, match="nonsense"):
        kernel(lambda b: b.nonsense)()


def test_the_linker_survives_a_function_that_it_cannot_find():
    @kernel
    def calling(b):
        b.code.declare("void @nowhere()")
        b.code.do("call void @nowhere()")

    with pytest.raises(KernelError, match="cannot link a kernel"):
        calling()
    check_kernel(new_kernel())


def test_a_name_that_llvmlite_has_lost_is_a_kernel_error(monkeypatch):
    monkeypatch.delattr(compiler.llvm, "JITLibraryBuilder")
    with pytest.raises(KernelError, match=r"cannot link.*AttributeError.*JITLibraryBuilder"):
        new_kernel()(1)


BROKEN = {
    "absent": ("sys.modules['llvmlite'] = None", "llvmlite cannot be imported (ModuleNotFound"),
    "library": (
        "import llvmlite.utils; llvmlite.utils.get_library_name = lambda: 'gone.so'",
        "llvmlite cannot be imported (OSError",
    ),
    # PR_SET_MDWE, which is systemd's MemoryDenyWriteExecute
    "executable": (
        "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) and sys.exit()",
        "the system refuses executable memory (PermissionError",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_saved_model_and_the_command_line_work_in_a_process_without_kernels(fault, tmp_path):
    if fault == "executable" and sys.platform != "linux":
        pytest.skip("needs Linux")
    model, x = network(), torch.rand(1, 3, 16, 16)
    (stream := sc.Stream(model))(x)
    sc.save(stream, tmp_path / "model")
    torch.save((x, model(x).detach()), tmp_path / "case")
    breaking, cause = BROKEN[fault]
    code = f"""
        import sys, warnings, torch
        {breaking}
        torch.backends.mkldnn.enabled = False  # it needs executable memory too
        import skimconv as sc, skimconv.cli
        x, y = torch.load({str(tmp_path / "case")!r})
        with warnings.catch_warnings(record=True) as caught:
            torch.testing.assert_close(sc.load({str(tmp_path / "model")!r})(x), y)
        print(*(each.message for each in caught))
        skimconv.cli.main(["info"])
    """
    if not (printed := run_python(code, COLUMNS="500")):
        pytest.skip("needs Linux 6.3")
    assert printed.startswith(WARNING + cause)
    assert f"  plain PyTorch, since {cause}" in printed
