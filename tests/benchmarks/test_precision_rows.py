"""The int8 and bfloat16 workloads on a small network, and the check that allows for rounding."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks import devices, int8_error
from benchmarks.case import Case, DotProduct, Layout, Target, UnavailableError
from benchmarks.check import WrongResultError, check_rounding, check_trial
from benchmarks.machine import Machine
from benchmarks.measure import measure
from benchmarks.timing import Budget
from benchmarks.workloads import int8_files, networks
from benchmarks.workloads.clips import Noise
from benchmarks.workloads.low_precision import Bfloat16, Int8, int8_file
from benchmarks.workloads.whole_models import Optimized

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def small(channels):
    def layer(inputs):
        return nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()

    return nn.Sequential(*layer(channels), *layer(16), nn.Conv2d(16, 8, 1))


DENSE = networks.Model(small, (1, 4, 16, 16))
RUNS = replace(DENSE, pruned_runs=0.75)
WORKLOADS = pytest.mark.parametrize(
    "workload",
    [Int8(DENSE), Int8(RUNS), Int8(RUNS, against_float32=True), Bfloat16(DENSE)],
    ids=["int8", "int8 runs", "int8 over float32", "bfloat16"],
)


@WORKLOADS
@pytest.mark.parametrize("layout", Layout)
def test_our_result_passes_and_the_peer_runs(workload, layout):
    trial = workload.prepare(layout)
    check_trial(trial, None)
    assert trial.peer(None)[0].shape == (1, 8, 16, 16)


@WORKLOADS
def test_a_slightly_wrong_result_fails(workload):
    trial = workload.prepare(Layout.CONTIGUOUS)
    with pytest.raises(WrongResultError, match="root mean square"):
        check_trial(replace(trial, ours=lambda _: (trial.ours(None)[0] * 1.03,)), None)


def test_other_roundings_pass_but_not_one_wrong_element():
    exact, noise, other = torch.randn(3, 4000, generator=torch.Generator().manual_seed(0))
    rounded, ours = exact + 0.1 * noise, exact + 0.1 * other
    check_rounding((ours,), (exact,), (rounded,))
    for wrong, message in (exact[7] + 1, "largest error"), (torch.nan, "error of nan"):
        ours[7] = wrong
        with pytest.raises(WrongResultError, match=message):
            check_rounding((ours,), (exact,), (rounded,))
    with pytest.raises(WrongResultError, match=r"is torch\.float64"):
        check_rounding((rounded.double(),), (exact,), (rounded,))


def test_the_file_keeps_the_runs_and_onnx_runtime_computes_it_in_int8(tmp_path):
    arrays = map(
        onnx.numpy_helper.to_array, onnx.load_from_string(int8_file(RUNS)).graph.initializer
    )
    weights = [torch.tensor(array) for array in arrays if array.ndim == 4]
    assert [weight.dtype for weight in weights] == [torch.int8] * 3
    assert all(weight.unflatten(1, (-1, 4)).any(2).float().mean() == 0.25 for weight in weights)

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(int8_file(RUNS), options, ["CPUExecutionProvider"])
    kinds = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert [kind for kind in kinds if "Conv" in kind] == ["QLinearConv"] * 3


def test_without_onnx_runtime_int8_is_skipped(monkeypatch):
    monkeypatch.setattr(int8_files, "installed_runtimes", list)
    with pytest.raises(UnavailableError, match="onnxruntime"):
        int8_files.quantized_onnx(small(4), [])


def test_the_limit_counts_a_dot_product_as_one_multiply_add():
    flops = [kind(DENSE).work(None).flops for kind in (Optimized, Bfloat16, Int8)]
    assert flops == [flops[0], flops[0] / 2, flops[0] / 4]


@pytest.mark.parametrize(
    ("facts", "types"),
    [
        ({"avx2": True, "avx512_vnni": False}, ()),
        ({"avx_vnni": True}, ("int8",)),
        ({"dot": True, "bf16": True}, ("int8", "bfloat16")),
    ],
)
def test_a_must_needs_its_dot_product(facts, types, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("skimconv.jit.capabilities.capabilities", lambda: facts)
        machine = Machine("cpu", "a CPU", "2.13", 1e9, 1e9, devices.Cpu().dot_products())
    assert machine.dot_products == types
    case = Case("Q2", "small", Bfloat16(DENSE), Target(1e9), judged_if=DotProduct("bfloat16"))
    result = measure(case, machine, Budget(0, 1, 1), probed=False)
    assert result.met == ("no" if "bfloat16" in types else "-")


def test_the_error_script_measures_on_other_frames_than_it_calibrates_on(monkeypatch):
    class Numbered(Noise):
        def one_by_one(self, size):
            return (torch.full((1, 3, 1, 1), number) for number in range(self.length))

    monkeypatch.setattr(int8_error, "CLIPS", [Numbered(101)])
    samples, others = int8_error.frames(10)
    assert (len(samples), len(others)) == (16, 10)
    assert samples[-1][0, 0] < others[0][0, 0]


def test_the_error_script_compares_three_ways():
    torch.manual_seed(0)
    model = nn.Sequential(DENSE.build(), nn.Flatten(), nn.Linear(8 * 16 * 16, 10)).eval()
    frames = torch.randn(12, 1, 4, 16, 16).unbind()
    found = list(int8_error.errors(model, frames[:8], frames[8:]))
    assert len(found) == 3
    assert all(1e-3 < error < 0.2 and 2 <= same <= 4 for _, error, same in found)
