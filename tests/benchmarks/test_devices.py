"""Benchmarks on a GPU, without one: the meta device holds operands, and CUDA has a stand-in."""

import contextlib
import gc
import json
import pickle
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import skimconv as sc
from benchmarks import cli, devices, probe
from benchmarks.case import LAST, Case, Layout, Target, Trial, UnavailableError
from benchmarks.check import WrongResultError, check_trial
from benchmarks.devices import Cuda, place
from benchmarks.rows import CASES
from benchmarks.rows.gpu import on_gpu
from benchmarks.rows.sparse import SECOND, STREET
from benchmarks.timing import Budget, race
from benchmarks.workloads import networks, runtimes
from benchmarks.workloads.blocks import BlockCopy, BlockLayer, Corner
from benchmarks.workloads.burst import Burst
from benchmarks.workloads.clips import Noise
from benchmarks.workloads.converted import ConvertedTraining
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.layer import Layer, random
from benchmarks.workloads.low_precision import Bfloat16, Int8, bfloat16_peers
from benchmarks.workloads.masked import MaskedForward, MaskedTraining
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.minkunet import Segmentation
from benchmarks.workloads.pooling import Pooling4d
from benchmarks.workloads.pretraining import MaskedPretraining, times_mask
from benchmarks.workloads.pruned import HugeKernel, PrunedLayer
from benchmarks.workloads.single_layers import SingleConv, SingleHugeKernel, SingleLinear
from benchmarks.workloads.sliced import HighRank
from benchmarks.workloads.sparse_networks import Inference, Scaling, Training
from benchmarks.workloads.visible import VisiblePatches
from benchmarks.workloads.whole_models import MaskedModel, Optimized, Streamed

LAYER, MASKS = Layer(4, 4, (8, 8)), Blocks(0.5, 4)
MODEL = networks.Model(networks.five_layers, (1, 3, 8, 8))


def classifier():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 2))


WORKLOADS = [
    Bfloat16(MODEL),
    BlockCopy(LAYER, MASKS, 6, scatters=True),
    BlockLayer(LAYER, Corner(0.5), 6),
    Burst(MaskedForward(LAYER, MASKS), 2),
    ConvertedTraining(classifier, 2, side=4),
    Dense((LAYER,), backward=True),
    HighRank(Layer(2, 2, (3,) * 4)),
    HugeKernel((9, 9), (3, 3), 0.1),
    Inference(SECOND[:3], STREET),
    MaskedForward(LAYER, MASKS, into_out=True),
    MaskedModel(MODEL, MASKS),
    MaskedPretraining(times_mask, (1, 1), (4, 8), batch=1, side=16),
    MaskedTraining(LAYER, MASKS),
    Optimized(MODEL),
    Pooling4d("max", (1, 2, 4, 4, 4, 4), 2, 2),
    PrunedLayer(LAYER, 90, "layer"),
    Scaling(SECOND[:3], STREET, 12),
    Segmentation(STREET, (4,) * 8, (1,) * 8),
    SingleConv(LAYER, masks=MASKS, optimized=True),
    SingleHugeKernel(HugeKernel((9, 9), (3, 3), 0.1)),
    SingleLinear(4, 4, 1, 75),
    Streamed(MODEL, Noise(6), 0.02),
    Training(SECOND[:3], STREET),
    VisiblePatches(replace(LAYER, groups=4), MASKS),
]


class OnMeta(Cuda):
    torch_device = torch.device("meta")


class OnHost(Cuda):
    torch_device = torch.device("cpu")


@pytest.fixture
def cuda(monkeypatch):
    """One GPU whose every call takes 2 ms. The result lists what it was asked to do."""
    log = []

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self):
            log.append("record")
            self.at = len(log)

        def synchronize(self):
            log.append("wait for event")
            self.reached = self.at

        def elapsed_time(self, end):
            assert self.at < end.at == end.reached
            return 2.0

    for name, stand_in in {
        "Event": Event,
        "synchronize": lambda: log.append("wait for device"),
        "device": lambda index: contextlib.nullcontext(),
        "get_device_name": lambda index: "Some GPU",
        "reset_peak_memory_stats": lambda: log.append("reset peak"),
        "memory_allocated": lambda: 1000,
        "max_memory_allocated": lambda: 5000,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    yield log
    devices._events.cache_clear()
    runtimes.best_peer.cache_clear()


def tensors_in(*roots):
    """All that these objects and closures hold."""
    seen, waiting = {}, list(roots)
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, (type, ModuleType)):
            continue
        seen[id(each)] = each
        if isinstance(each, FunctionType):
            waiting += each.__closure__ or ()
        elif not isinstance(each, torch.Tensor):
            waiting += gc.get_referents(each)
    return [each for each in seen.values() if isinstance(each, torch.Tensor)]


def test_every_kind_of_workload_is_covered():
    assert {*map(type, WORKLOADS), Int8} == {type(case.workload) for case in CASES}


def test_int8_is_skipped(cuda):
    with OnMeta().in_use(), pytest.raises(UnavailableError, match="CPU only"):
        Int8(MODEL).prepare(Layout.CONTIGUOUS)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: type(workload).__name__)
def test_no_operand_is_left_on_the_cpu(workload, cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("SKIMCONV_DATA", str(tmp_path))
    for folder in "lidar", "pruned":
        (tmp_path / folder).mkdir()
    np.ones((1, 4), "<f4").cumsum(1).clip(0, 0.5).tofile(tmp_path / STREET.names[0])
    np.savez(tmp_path / "pruned/resnet50_3x3", **{"90/layer": np.ones(LAYER.weight_shape, bool)})
    # These read values, which the meta device does not have.
    monkeypatch.setattr(sc, "Blocks", lambda mask, *_: mask)
    monkeypatch.setattr(sc.PrunedWeight, "from_dense", lambda dense: SimpleNamespace(values=dense))
    for name in "convert", "optimize", "Masked", "Stream":
        monkeypatch.setattr(sc, name, lambda model, **_: model)
    bfloat16_peers.cache_clear()  # it may hold another test's tensors
    getattr(workload, "_output_shape", None)  # counts a model's weights, once

    with OnMeta().in_use():
        held = tensors_in(workload.prepare(Layout.CHANNELS_LAST), place(workload.draw(0)))
    assert {tensor.device.type for tensor in held} == {"meta"}


@pytest.mark.parametrize("layout", Layout)
def test_operands_keep_their_layout(layout, cuda):
    with OnMeta().in_use():
        assert (
            random((2, 3, 4, 1, 5, 6), layout, 0).stride()
            == layout.empty((2, 3, 4, 1, 5, 6)).stride()
        )


def test_the_events_enclose_the_call_on_an_idle_device(cuda):
    assert Cuda().time_call(cuda.append, "call") == 0.002
    assert cuda[-5:] == ["wait for device", "record", "call", "record", "wait for event"]


@pytest.mark.parametrize("tf32", [True, False])
def test_both_switches_are_set_alike_and_put_back(tf32, cuda):
    def switches():
        cudnn = torch.backends.cudnn
        return cudnn.benchmark, cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    before = switches()
    with Cuda(tf32=tf32).in_use():
        assert switches() == (True, tf32, tf32)
    assert switches() == before
    assert devices.current().is_cpu


def test_tf32_is_tolerated_only_where_it_is_on_and_a_missing_tap_never(cuda):
    x, weight, _ = Layer(32, 32, (32, 32)).operands(Layout.CONTIGUOUS)

    def against_float32(*operands):
        return Trial(lambda _: (torch.conv2d(*operands),), lambda _: (torch.conv2d(x, weight),))

    truncated = ((each.view(torch.int32) & -(1 << 13)).view(torch.float32) for each in (x, weight))
    in_tf32, lacking = against_float32(*truncated), weight.clone()
    lacking[:, 0, 0, 0] = 0
    with Cuda(tf32=False).in_use(), pytest.raises(WrongResultError):
        check_trial(in_tf32, None)
    with Cuda().in_use():
        check_trial(in_tf32, None)
        with pytest.raises(WrongResultError):
            check_trial(against_float32(x, lacking), None)


def test_a_second_mask_is_checked_too(cuda, monkeypatch):
    conv, signs = sc.conv, iter([1, -1])
    monkeypatch.setattr(sc, "conv", lambda *args, **named: conv(*args, **named) * next(signs))
    with OnHost().in_use(), pytest.raises(WrongResultError):
        race(MaskedForward(LAYER, MASKS, layouts=LAST), Budget(0, 1, 1))


def test_a_forced_row_forces_the_devices_kernels(cuda, monkeypatch):
    chosen = []
    monkeypatch.setattr(sc, "backend", lambda name: chosen.append(name) or contextlib.nullcontext())
    for device in devices.Cpu(), OnHost():
        with device.in_use():
            Dense((LAYER,), forced=True).prepare(Layout.CONTIGUOUS).ours(None)
    assert chosen == ["llvm", "triton"]


def test_only_pytorch_is_a_peer_and_only_three_rows_have_targets(cuda):
    cases = [on_gpu(case) for case in CASES]
    musts = [(case.row, case.must.ratio) for case in cases if case.must]
    assert musts == [*[("D1", 1.5)] * 5, ("D2", 8), ("G1", 4)]
    assert not any(case.goal or (case.mean and case.mean.must) for case in cases)
    assert not any(peer in case.label for case in cases for peer in ("spconv", "ONNX", "OpenVINO"))
    with OnHost().in_use():
        assert set(runtimes.all_peers(MODEL)) == {"Torch contiguous", "Torch channels-last"}


def test_a_run_names_the_device_and_probes_with_its_own_cache(cuda, tmp_path, monkeypatch):
    caches = []

    def in_this_process(flag, code, request, reply, **environment):
        caches.append(environment["TRITON_CACHE_DIR"])
        assert OnHost(tf32=False) in pickle.loads(Path(request).read_bytes())
        probe.serve(request, reply)

    monkeypatch.setattr(probe, "_python", in_this_process)
    monkeypatch.setattr(cli, "import_seconds", lambda: 0.1)
    monkeypatch.setattr(cli, "FULL", Budget(0, 2, 2))
    monkeypatch.setattr(cli.plots, "draw", lambda results: {})
    monkeypatch.setattr(devices, "find", lambda name, tf32: OnHost(tf32=tf32))
    monkeypatch.setattr(devices, "_MATMUL_SIDE", 10)
    monkeypatch.setattr("benchmarks.machine._COPY_ELEMENTS", 1000)
    case = Case("X1", "tiny", MaskedForward(LAYER, MASKS), must=Target(9), gpu_must=Target(1))
    assert cli.main(["--device", "cuda", "--no-tf32", "--output", str(tmp_path)], [case]) == 0

    run = json.loads((tmp_path / "all-cuda.json").read_text())
    assert run["machine"]["flops_per_second"] == pytest.approx(2000 / 0.002)
    assert run["machine"]["bytes_per_second"] == pytest.approx(8000 / 0.002)
    (result,) = run["results"]
    assert (result["ours"]["seconds"], result["met"]) == ([0.002] * 2, "must")
    assert result["first_call"]["warm"]["extra_bytes"] == 5000 - 1000 - 4 * 4 * 8 * 8
    assert result["exceeded_limits"] is None
    cold, warm = caches
    assert cold == warm
    markdown = (tmp_path / "all-cuda.md").read_text()
    assert all(words in markdown for words in ("Some GPU", "TF32 off", "matmul peak", "H100"))


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:99", "CUDA device(s)"), ("tpu", "must be cpu, cuda or cuda:N")]
)
def test_a_missing_device_is_named(name, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["M1", "--device", name])
    assert f"--device is {name!r}" in (error := capsys.readouterr().err)
    assert message in error
