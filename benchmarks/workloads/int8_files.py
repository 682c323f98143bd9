"""A network as an int8 ONNX file, made by ONNX Runtime's own tools."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import UnavailableError
from benchmarks.workloads.runtimes import installed_runtimes, traced_onnx


def quantized_onnx(network: nn.Module, samples: Sequence[Tensor]) -> bytes:
    """In QDQ form: uint8 activations by the samples' ranges, symmetric int8 weights by channel."""
    if "ONNX Runtime" not in installed_runtimes():
        raise UnavailableError("needs onnx and onnxruntime, from the bench extra")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    exported = onnx.load_from_string(traced_onnx(network, (samples[0],)))
    feeds = iter([{exported.graph.input[0].name: x.contiguous().numpy()} for x in samples])
    with tempfile.TemporaryDirectory() as folder:
        prepared, quantized = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
        quantization.quant_pre_process(exported, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            quantized,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return quantized.read_bytes()


def loaded(exported: bytes) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(exported)
        return sc.load_onnx(path)
