"""Every way in which PyTorch, ONNX Runtime and OpenVINO can run a network."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Layout, Outputs
from benchmarks.workloads import runtimes
from benchmarks.workloads.runtimes import RUNTIMES, Runner
from benchmarks.zoo.outputs import tensors_of

PEERS = "PyTorch", *RUNTIMES
ORIGINAL = "the original file"
Inputs = tuple[Tensor, ...]


class Flattened(nn.Module):
    """A copy of a model that returns only tensors, as exporters want."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.eval()(*inputs)  # what a first call caches is then exported as constants

    def forward(self, *inputs: Tensor) -> Outputs:
        return tensors_of(self.model(*inputs))


def laid_out(x: Tensor, layout: Layout) -> Tensor:
    return layout.empty(x.shape).copy_(x) if x.ndim > 3 else x


def ways_to_run(
    model: nn.Module, inputs: Inputs, original: Path | None = None
) -> dict[tuple[str, str], Callable[[], Runner]]:
    """By peer and way. Each may fail to build: no exporter takes every network."""
    ways = {
        ("PyTorch", layout.value): functools.partial(_in_torch, model, inputs, layout)
        for layout in Layout
    }

    @functools.cache
    def exported(exporter: Callable[[nn.Module, Inputs], Any]) -> Any:
        return exporter(Flattened(model, inputs), inputs)

    def in_runtime(peer: str, exporter: Callable[[nn.Module, Inputs], Any]) -> Runner:
        return RUNTIMES[peer][1](exported(exporter), inputs)

    for peer in runtimes.installed_runtimes():
        if original:
            ways[peer, ORIGINAL] = functools.partial(RUNTIMES[peer][1], original, inputs)
        exporters = {"traced ONNX": runtimes.traced_onnx, "exported ONNX": exported_onnx}
        if peer == "OpenVINO":
            exporters["its own converter"] = converted_by_openvino
        for way, exporter in exporters.items():
            ways[peer, way] = functools.partial(in_runtime, peer, exporter)
    return ways


def _in_torch(model: nn.Module, inputs: Inputs, layout: Layout) -> Runner:
    model, inputs = copy.deepcopy(model), tuple(laid_out(x, layout) for x in inputs)
    for weight in model.parameters():
        weight.data = laid_out(weight.data, layout)
    return torch.inference_mode()(lambda: model(*inputs))


def exported_onnx(model: nn.Module, inputs: Inputs) -> bytes:
    program = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def converted_by_openvino(model: nn.Module, inputs: Inputs) -> Any:
    shapes = [list(x.shape) for x in inputs]
    return runtimes.import_openvino().convert_model(model, example_input=inputs, input=shapes)
