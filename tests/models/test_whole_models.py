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


@pytest.mark.parametrize(
    ("build", "depthwise_layers", "millions"), [(mobilenet_v1, 13, 4.2), (convnext_t, 18, 28.6)]
)
def test_the_benchmark_networks(build, depthwise_layers, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in build().parameters()) / 1e6, 1) == millions
    workload = ConvertedTraining(build, batch=2, side=64)
    assert workload.layer_count == depthwise_layers
    check_trial(workload.prepare(Layout.CHANNELS_LAST), None)
