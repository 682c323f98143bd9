"""The zoo's harness, on tiny networks that need none of its packages."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
import rich.console
import torch
from torch import nn

import skimconv as sc
from benchmarks.case import UnavailableError
from benchmarks.check import WrongResultError
from benchmarks.timing import Budget
from benchmarks.workloads import networks, runtimes
from benchmarks.workloads.networks import Model
from benchmarks.zoo import cli, measure, peers, report, start_up
from benchmarks.zoo.networks import NETWORKS, Network, noise
from benchmarks.zoo.outputs import check_detections
from models.networks import Lambda

ONCE = Budget(seconds=0, min_rounds=1, max_rounds=1)
TINY = Network("Tiny", partial(networks.residual_units, 8), (8, 6, 6), noise)


@pytest.fixture(autouse=True)
def _only_pytorch(monkeypatch):
    monkeypatch.setattr(runtimes, "installed_runtimes", list)


def printed(run, capsys):
    rich.console.Console(width=200).print(*report.sections(run))
    return " ".join(capsys.readouterr().out.split())


def test_a_crash_costs_only_its_own_network(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(NETWORKS, "crash", Network("Crash", partial(os._exit, 1)))
    monkeypatch.setitem(NETWORKS, "tiny", TINY)
    assert cli.main(["crash", "tiny", "--quick", "--output", str(tmp_path)]) == 1
    output, saved = capsys.readouterr().out, json.loads((tmp_path / "zoo.json").read_text())
    assert "crash: FAILED" in output
    assert "Z1 geometric mean, of 1 of 14 networks" in output
    assert (list(saved["ratios"]), list(saved["failed"])) == (["tiny"], ["crash"])
    assert set(saved["results"]["tiny"]["samples"]["skimconv"]) == {"contiguous", "channels-last"}
    assert saved["results"]["tiny"]["not_captured"] == ""
    assert (tmp_path / "zoo.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        cli.main(["zebra"])
    assert "no network is named zebra" in capsys.readouterr().err


def test_networks_are_calibrated_repeatable_and_never_called():
    class Caching(nn.Sequential):
        anchors = None

        def forward(self, x):
            self.anchors = x.shape
            return super().forward(100 * x)

    network = Network(
        "", lambda: Caching(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), (3, 20, 20), noise
    )
    model, (x,) = network.build(), network.inputs()
    assert model.anchors is None
    assert not any(module.training for module in model.modules())
    assert 0.5 < model(x).std() < 1.2
    assert torch.equal(model(x), network.build()(x))


def test_our_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(sc, "optimize", lambda model: lambda x: model(x) * 1.01)
    with pytest.raises(WrongResultError):
        measure.measure(TINY, ONCE)


def test_a_peers_wrong_way_is_left_out(monkeypatch):
    def ways(model, inputs, original):
        return {
            ("PyTorch", "right"): lambda: lambda: model(*inputs),
            ("OpenVINO", "wrong"): lambda: lambda: model(*inputs) * 1.01,
        }

    monkeypatch.setattr(measure, "ways_to_run", ways)
    result = measure.measure(TINY, ONCE)
    assert set(result.samples) == {"skimconv", "PyTorch"}
    assert result.left_out["OpenVINO, wrong"].startswith("WrongResultError")


@pytest.fixture
def from_a_file(monkeypatch, tmp_path):
    """With ONNX Runtime as a peer, less the slow exporter."""
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(runtimes, "installed_runtimes", lambda: ["ONNX Runtime"])
    monkeypatch.setattr(peers, "exported_onnx", None)
    monkeypatch.setenv("SKIMCONV_DATA", str(tmp_path))
    (tmp_path / "models").mkdir()
    exported = runtimes.traced_onnx(TINY.build(), TINY.inputs())
    (tmp_path / "models/fastestdet.onnx").write_bytes(exported)
    return replace(NETWORKS["fastestdet"], shape=TINY.shape, samples=noise)


def test_peers_run_the_original_file_too(from_a_file):
    result = measure.measure(from_a_file, ONCE)
    assert set(result.samples["ONNX Runtime"]) == {peers.ORIGINAL, "traced ONNX"}


def test_a_file_that_we_misread_is_not_timed(from_a_file, monkeypatch):
    monkeypatch.setattr(sc, "load_onnx", lambda path: nn.ReLU())
    with pytest.raises(WrongResultError):
        measure.measure(from_a_file, ONCE)


@pytest.mark.parametrize("key", ["fastestdet", "ultraface"])
def test_a_missing_file_is_named(monkeypatch, tmp_path, key):
    monkeypatch.setenv("SKIMCONV_DATA", str(tmp_path))
    with pytest.raises(UnavailableError, match=f"needs models/{key}"):
        measure.measure(NETWORKS[key], ONCE)


def test_a_network_that_is_not_captured_says_so():
    network = Network("", lambda: Lambda(lambda x: x if x.sum() > 0 else -x), (3, 4, 4), noise)
    assert "captured" in measure.measure(network, ONCE).not_captured


def test_detections_may_change_order_but_not_value():
    boxes, scores, labels = expected = 320 * torch.rand(100, 4), torch.rand(100), torch.arange(100)
    check_detections(tuple(each.flip(0)[1:] for each in expected), expected)
    for wrong in (
        (boxes + 1, scores, labels),
        (boxes, scores * 1.01, labels),
        (boxes, scores, labels.flip(0)),
        tuple(each[:90] for each in expected),
        tuple(each[[0] * 100] for each in expected),
    ):
        with pytest.raises(WrongResultError):
            check_detections(wrong, expected)


def test_z1_is_of_the_zoo_alone_and_against_the_best_peer(capsys):
    def result(ours):
        others = {"PyTorch": {"a": [9.0]}, "OpenVINO": {"a": [3.0], "b": [0.1, 2.0, 2.1]}}
        return measure.Result({"skimconv": {"a": [ours]}, **others}, 1.0, "", {})

    results = dict.fromkeys(NETWORKS, result(1.0)) | {"yolo": result(4.0), "other": result(99.0)}
    text = printed(report.Run("", {}, results, start_up.StartUp(0.9, 0.5, 0.1, 10**8)), capsys)
    assert "Z1 lowest ratio 0.50 0.9 1.3 no Z1 geometric mean 1.78 1.2 2 must" in text
    assert "Z5 first call, s 0.90 3 1 goal Z5 new size, s 0.50 0.4 0.05 no" in text


def test_start_up_meets_a_new_size_only_after_the_cache_is_filled(monkeypatch, tmp_path):
    processes = []

    def in_this_process(call, log, SKIMCONV_CACHE_DIR):
        def optimize(model):
            processes.append([])
            return lambda x: processes[-1].append(tuple(x.shape))

        monkeypatch.setattr(sc, "optimize", optimize)
        return call()

    monkeypatch.setattr(start_up, "in_new_process", in_this_process)
    start_up.measure_start_up(Model(networks.residual_units, (1, 8, 6, 6)), tmp_path / "log")
    usual, new = (1, 8, 6, 6), (1, 8, 38, 102)
    assert processes[:3] == [[usual], [usual, new], [usual, new]]
    assert processes[3:] in ([], [[(batch, 8, 6, 6) for batch in range(1, 10)]])
