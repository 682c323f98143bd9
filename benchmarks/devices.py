"""All that differs between devices. Workloads only hand their operands to `place`."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from benchmarks.memory import PeakDeviceMemory, PeakMemory

T = TypeVar("T")

# Of a typical element. Float32 sums of a million terms in different orders stay inside it; one
# term missing from ten thousand, or bfloat16 arithmetic, does not.
FLOAT32_TOLERANCE = 5e-4
# TF32 keeps ten bits of each factor, and a kernel may round or truncate. Truncating, simulated on
# a CPU, moves the worst output by 0.4% after one layer, 2.6% after five and 11% after ResNet-50.
TF32_PER_LAYER, TF32_AT_MOST = 0.01, 0.2
_MATMUL_SIDE = 8192  # milliseconds on the fastest cards, so the launch does not count
# As `torch.cpu.get_capabilities` names them, on x86 and on ARM.
_DOT_PRODUCTS = {"int8": ("avx512_vnni", "avx_vnni", "dot"), "bfloat16": ("avx512_bf16", "bf16")}


class Device(ABC):
    """A description without state, so that it can be sent to another process."""

    kind: ClassVar[str]
    # The backend that a row forces when it measures our own kernels.
    kernels: ClassVar[str]
    # On how many masks or sets of sites a result is checked before it is timed.
    checks: ClassVar[int]

    @property
    def is_cpu(self) -> bool:
        """Only then do ONNX Runtime, OpenVINO and spconv run, and the CPU's targets apply."""
        return self.kind == "cpu"

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def allowed_error(self, expected: Tensor, typical: float, depth: int) -> Tensor | float:
        """For each element of a result, after `depth` layers in a row."""
        return FLOAT32_TOLERANCE * typical

    def dot_products(self) -> tuple[str, ...]:
        """The types for which a CPU has such an instruction."""
        return ()

    def start_torch(self) -> None:
        """Pay for PyTorch's own thread pool and for the imports of its first backward pass."""
        x = torch.ones(1 << 17, requires_grad=True, device=self.torch_device)
        torch.autograd.grad(x * 2, x, torch.ones_like(x))

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def time_call(self, call: Callable[..., object], *args: object) -> float: ...

    @abstractmethod
    def peak_arithmetic(self) -> tuple[Callable[[], object], int]:
        """A call that computes as fast as the device can, and its FLOPs."""

    @abstractmethod
    def watch_memory(self) -> PeakMemory | PeakDeviceMemory | None:
        """From now on. None where the peak cannot be known."""


@dataclass(frozen=True)
class Cpu(Device):
    kind, kernels, checks = "cpu", "llvm", 1

    def describe(self) -> str:
        from benchmarks import fma  # not at the top: a probe's first call has to import the JIT

        return f"{fma.cpu_name()}, {torch.get_num_threads()} threads"

    def dot_products(self) -> tuple[str, ...]:
        from skimconv.jit.capabilities import capabilities

        facts = capabilities()
        return tuple(dtype for dtype, names in _DOT_PRODUCTS.items() if any(map(facts.get, names)))

    def time_call(self, call: Callable[..., object], *args: object) -> float:
        start = perf_counter()
        call(*args)
        return perf_counter() - start

    def peak_arithmetic(self) -> tuple[Callable[[], object], int]:
        from benchmarks import fma

        return fma.on_all_threads()

    def watch_memory(self) -> PeakMemory | None:
        return PeakMemory() if PeakMemory.is_supported() else None


@dataclass(frozen=True)
class Cuda(Device):
    index: int = 0
    tf32: bool = True

    # "auto" routes on the previous call's active count, so a second call may take another route.
    kind, kernels, checks = "cuda", "triton", 2

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind, self.index)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Some peers convolve and some multiply matrices, so both TF32 switches are set alike."""
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, self.tf32, self.tf32
        try:
            with torch.cuda.device(self.index), super().in_use():
                yield
        finally:
            cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before

    def allowed_error(self, expected: Tensor, typical: float, depth: int) -> Tensor | float:
        if not self.tf32:
            return super().allowed_error(expected, typical, depth)
        # Truncation shrinks every product, so large elements are further off.
        return min(TF32_PER_LAYER * depth, TF32_AT_MOST) * expected.abs().clamp_(min=typical)

    def start_torch(self) -> None:
        """And for loading cuDNN and cuBLAS."""
        super().start_torch()
        x = torch.ones(8, 8, 3, 3, requires_grad=True, device=self.torch_device)
        y = torch.conv2d(x, x).flatten(1)
        torch.autograd.grad((y @ y).sum(), x)

    def describe(self) -> str:
        return (
            f"{torch.cuda.get_device_name(self.index)}, cuDNN {torch.backends.cudnn.version()} "
            f"in benchmark mode, TF32 {'on' if self.tf32 else 'off'} for both sides"
        )

    def time_call(self, call: Callable[..., object], *args: object) -> float:
        """An idle device stamps `start` at once, and `end` only after the host has come back.

        So the time holds Python and the launches as well as the kernels.
        """
        start, end = _events(self.index)
        torch.cuda.synchronize()
        start.record()
        call(*args)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def peak_arithmetic(self) -> tuple[Callable[[], object], int]:
        # Not constants: they draw less power than data does, and so run at a higher clock.
        a, b, out = torch.randn(3, _MATMUL_SIDE, _MATMUL_SIDE, device=self.torch_device)
        return functools.partial(torch.mm, a, b.T, out=out), 2 * _MATMUL_SIDE**3

    def watch_memory(self) -> PeakDeviceMemory:
        return PeakDeviceMemory()


@functools.cache
def _events(index: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    """One pair for each device, recorded once: that creates them, which must not be timed."""
    pair = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for event in pair:
        event.record()
    return pair


_CPU = Cpu()
_current: ContextVar[Device] = ContextVar("device", default=_CPU)


def current() -> Device:
    return _current.get()


def find(name: str, *, tf32: bool = True) -> Device:
    if name == "cpu":
        return _CPU
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N")
    index, count = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise ValueError(
            f"--device is {name!r}, but PyTorch {torch.__version__} finds {count} CUDA device(s)"
        )
    return Cuda(index, tf32)


def place(operands: T) -> T:
    """A tensor, a module, or nested tuples and lists of them, on the device that is in use.

    Operands are made on the CPU and moved with their strides, so all devices get the same values.
    """
    target = current().torch_device
    return tree_map_only((Tensor, nn.Module), lambda each: each.to(target), operands)
