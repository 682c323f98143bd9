"""The best dense peer for a whole model: PyTorch, ONNX Runtime or OpenVINO."""

from __future__ import annotations

import copy
import functools
import io
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Layout, Outputs
from benchmarks.check import check_outputs
from benchmarks.devices import current
from benchmarks.timing import Budget, time_call
from benchmarks.workloads.layer import random
from benchmarks.workloads.networks import Model

Runner = Callable[[], Outputs]

_HEATS = Budget(seconds=0.3, min_rounds=2, max_rounds=30)
# Idle OpenMP workers spin for a few milliseconds before they sleep.
_SPIN_SECONDS = 0.02


def in_torch(network: nn.Module, x: Tensor, memory_format: torch.memory_format) -> Runner:
    network = copy.deepcopy(network).to(memory_format=memory_format)
    x = x.contiguous(memory_format=memory_format)
    return lambda: (network(x),)


def in_onnx_runtime(
    exported: bytes | Path, inputs: Sequence[Tensor], *, fused: bool = True
) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its workers spin during a call, as they do by default, but not on into ours.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: tuple(map(torch.from_numpy, session.run(None, feed)))


def import_openvino() -> ModuleType:
    # Importing OpenVINO reports to its makers, unless this package seems to be absent.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino


def in_openvino(model: Any, inputs: Sequence[Tensor], *, precision: str = "f32") -> Runner:
    """`model` is ONNX, or OpenVINO's own."""
    core = import_openvino().Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread, which is ours too
    }
    model = core.read_model(model) if isinstance(model, (bytes, Path)) else model
    compiled, feed = core.compile_model(model, "CPU", settings), [x.numpy() for x in inputs]
    return lambda: tuple(
        map(torch.from_numpy, compiled(feed, share_inputs=True, share_outputs=True).to_tuple())
    )


RUNTIMES = {
    "ONNX Runtime": ("onnxruntime", in_onnx_runtime),
    "OpenVINO": ("openvino", in_openvino),
}


def installed_runtimes() -> list[str]:
    """Both read the model as ONNX, which PyTorch needs the onnx package to write."""
    return [name for name, (its, _) in RUNTIMES.items() if find_spec(its) and find_spec("onnx")]


def describe_peers() -> str:
    """Which peers run here, and which are missing."""
    return f"against {', '.join(['Torch', *installed_runtimes()])}{describe_missing(*RUNTIMES)}"


def describe_missing(*wanted: str) -> str:
    missing = [name for name in wanted if name not in installed_runtimes()]
    return f" (missing: {', '.join(missing)})" if missing else ""


def let_workers_sleep() -> None:
    """So that no idle thread of the last call takes a core from the next."""
    if current().is_cpu:  # an idle GPU would lower its clock
        time.sleep(_SPIN_SECONDS)


def all_peers(model: Model) -> dict[str, Runner]:
    """Each runs the model on one input, and has been seen to give PyTorch's result."""
    network, x = model.build(), random(model.input_shape, Layout.CONTIGUOUS, seed=0)
    peers = {"Torch channels-last": in_torch(network, x, torch.channels_last)}
    if current().is_cpu and (runtimes := installed_runtimes()):
        exported = traced_onnx(network, (x,))
        peers |= {name: RUNTIMES[name][1](exported, (x,)) for name in runtimes}
    expected = network(x)
    depth = sum(isinstance(module, nn.Conv2d) for module in network.modules())
    for peer in peers.values():
        check_outputs(peer(), (expected,), depth)
    return {"Torch contiguous": lambda: (network(x),), **peers}


@functools.lru_cache(maxsize=1)
def best_peer(model: Model) -> Runner:
    return fastest(all_peers(model))


def fastest(peers: dict[str, Runner]) -> Runner:
    """The winner of a short race, whose times go to the log."""
    seconds = {name: _best_time(peer) for name, peer in peers.items()}
    ranking = sorted(seconds, key=seconds.__getitem__)
    times = ", ".join(f"{name} {seconds[name] * 1e3:.1f} ms" for name in ranking)
    print(f"Peers, best first: {times}", file=sys.stderr)
    return peers[ranking[0]]


def _best_time(peer: Runner) -> float:
    let_workers_sleep()
    seconds: list[float] = []
    while _HEATS.allows(len(seconds), sum(seconds)):
        seconds.append(time_call(peer))
    return min(seconds)


def traced_onnx(network: nn.Module, inputs: tuple[Tensor, ...]) -> bytes:
    stream = io.BytesIO()
    # The tracing exporter is deprecated, but needs no further package and takes a second.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(network, inputs, stream, dynamo=False)
    return stream.getvalue()
