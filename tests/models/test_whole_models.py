"""The example and the benchmark's networks, with random weights and small images."""

import runpy
from pathlib import Path

import pytest
import torch

from benchmarks.case import Layout
from benchmarks.check import check_trial
from benchmarks.workloads.converted import ConvertedTraining
from benchmarks.workloads.depthwise_networks import convnext_t, mobilenet_v1

EXAMPLE = Path(__file__).parents[2] / "examples" / "pruned_resnet.py"


def test_the_pruned_resnet_agrees_with_the_dense_one(capsys):
    example = runpy.run_path(str(EXAMPLE))
    assert example["compare"](example["ResNet18"](), 0.9, torch.randn(2, 3, 32, 32), 1) < 1e-5
    assert "20 layers swapped\nsame class for 2 of 2" in capsys.readouterr().out


def test_the_pruned_resnet_is_saved_in_int8(tmp_path, capsys):
    torch.manual_seed(0)
    example, path = runpy.run_path(str(EXAMPLE)), tmp_path / "int8.safetensors"
    model, (x, *samples) = example["ResNet18"]().eval(), torch.randn(4, 2, 3, 32, 32)
    example["prune_by_magnitude"](model, 0.9)
    assert 1e-4 < example["save_in_int8"](model, samples, x, path, 1) < 0.05
    assert "% from float32's" in capsys.readouterr().out
    assert path.stat().st_size < 0.3 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize(
    ("build", "depthwise_layers", "millions"), [(mobilenet_v1, 13, 4.2), (convnext_t, 18, 28.6)]
)
def test_the_benchmark_networks(build, depthwise_layers, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in build().parameters()) / 1e6, 1) == millions
    workload = ConvertedTraining(build, batch=2, side=64)
    assert workload.layer_count == depthwise_layers
    check_trial(workload.prepare(Layout.CHANNELS_LAST), None)
