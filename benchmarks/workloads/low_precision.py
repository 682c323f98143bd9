"""`sc.optimize` in int8 and in bfloat16, against the best runtime at the same precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, UnavailableError, Work
from benchmarks.check import check_rounding
from benchmarks.devices import current
from benchmarks.workloads import int8_files, runtimes
from benchmarks.workloads.layer import FLOAT_BYTES, random
from benchmarks.workloads.networks import Model
from benchmarks.workloads.runtimes import Runner
from benchmarks.workloads.whole_models import Optimized

CALIBRATION_SEEDS = range(10, 18)  # the timed input is not among them


@dataclass(frozen=True)
class Peers:
    best: Runner
    exact: Outputs  # of the float32 model
    rounded: Outputs  # of a plain implementation at the lower precision


def _input(model: Model, layout: Layout = Layout.CONTIGUOUS, seed: int = 0) -> Tensor:
    """The same values in each layout, so that one reference serves all."""
    x = random(model.input_shape, Layout.CONTIGUOUS, seed)
    return random(model.input_shape, layout, seed).copy_(x)


@functools.lru_cache(maxsize=3)
def int8_file(model: Model) -> bytes:
    samples = [_input(model, seed=seed) for seed in CALIBRATION_SEEDS]
    return int8_files.quantized_onnx(model.build(), samples)


def _int8_results(model: Model) -> tuple[Outputs, Outputs]:
    """Unfused, ONNX Runtime computes the file as it is written, in float32 between roundings."""
    x = _input(model)
    return (model.build()(x),), runtimes.in_onnx_runtime(int8_file(model), (x,), fused=False)()


@functools.lru_cache(maxsize=1)
def int8_peers(model: Model) -> Peers:
    exact, rounded = _int8_results(model)
    peers = {
        name: runtimes.RUNTIMES[name][1](int8_file(model), (_input(model),))
        for name in runtimes.installed_runtimes()
    }
    if "int8" in current().dot_products():  # without them, both let pairs of products saturate
        for peer in peers.values():
            check_rounding(peer(), exact, rounded)
    return Peers(runtimes.fastest(peers), exact, rounded)


@functools.lru_cache(maxsize=1)
def own_float32(model: Model) -> Peers:
    fast = sc.optimize(model.build())

    def on(x: Tensor) -> Runner:
        fast(x)  # the first call prepares
        return lambda: (fast(x),)

    peers = {f"float32 {layout.value}": on(_input(model, layout)) for layout in Layout}
    return Peers(runtimes.fastest(peers), *_int8_results(model))


@functools.lru_cache(maxsize=1)
def bfloat16_peers(model: Model) -> Peers:
    network, x = model.build(), _input(model)
    in_torch = runtimes.in_torch(model.build().bfloat16(), x.bfloat16(), torch.channels_last)
    peers, exact, rounded = {"Torch channels-last": in_torch}, (network(x),), in_torch()
    if current().is_cpu and "OpenVINO" in runtimes.installed_runtimes():
        exported = runtimes.traced_onnx(network, (x,))
        peers["OpenVINO"] = runtimes.in_openvino(exported, (x,), precision="bf16")
        check_rounding(tuple(y.bfloat16() for y in peers["OpenVINO"]()), exact, rounded)
    return Peers(runtimes.fastest(peers), exact, rounded)


@dataclass(frozen=True)
class _LowPrecision(Optimized):
    element_bytes: ClassVar[int]

    def _against(self, peers: Callable[[Model], Peers], fast: Callable, x: Tensor) -> Trial:
        """The peers are made at the check, so neither in the timing nor in the probes."""
        return Trial(
            ours=lambda _: (fast(x),),
            peer=lambda _: peers(self.model).best(),
            expected=lambda _: peers(self.model).exact,
            rounded=lambda _: peers(self.model).rounded,
        )

    def work(self, drawn: None) -> Work:
        """A dot product of the elements in 32 bits counts as one multiply-add."""
        in_float32, packed = super().work(drawn), FLOAT_BYTES // self.element_bytes
        return Work(in_float32.flops // packed, in_float32.traffic // packed)


@dataclass(frozen=True)
class Int8(_LowPrecision):
    """All sides read one ONNX file, unless the peer is our own float32."""

    against_float32: bool = False
    element_bytes = 1

    def prepare(self, layout: Layout) -> Trial:
        if not current().is_cpu:
            raise UnavailableError("int8 is timed on the CPU only")
        fast = sc.optimize(int8_files.loaded(int8_file(self.model)))
        peers = own_float32 if self.against_float32 else int8_peers
        return self._against(peers, fast, _input(self.model, layout))


@dataclass(frozen=True)
class Bfloat16(_LowPrecision):
    element_bytes = 2

    def prepare(self, layout: Layout) -> Trial:
        fast = sc.optimize(self.model.build().bfloat16())
        return self._against(bfloat16_peers, fast, _input(self.model, layout).bfloat16())
