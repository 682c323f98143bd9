"""What kernels are compiled for: a CPU, and the machine that describes it."""

import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

from skimconv.core import machine
from skimconv.core.failure import KernelError, as_kernel_error
from skimconv.core.machine import Machine
from skimconv.jit import threads
from skimconv.jit.binding import llvm
from skimconv.jit.capabilities import capabilities
from skimconv.jit.types import BF16, TYPE_OF, U8, Type


class Cpu(NamedTuple):
    """A CPU as LLVM names it."""

    triple: str
    name: str
    features: str

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def masks(self, element: Type) -> bool:
        """Whether one instruction loads or stores some of a vector's lanes."""
        return self.has("avx512bw") or (self.has("avx2") and element.size >= 4)

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","


class Target(NamedTuple):
    machine: Machine
    cpu: Cpu

    def lanes(self, type: Type) -> int:
        return self.machine.vector_bytes // type.widened.size

    def dots(self, type: Type) -> bool:
        """Whether one instruction adds the products of 32 bits of such elements to each lane."""
        has, size = self.cpu.has, self.machine.vector_bytes
        if self.cpu.is_arm:
            return type == U8 and has("dotprod") and size == 16
        if type == U8:
            return has("avx512vnni") or (has("avxvnni") and size < 64)
        return type == BF16 and has("avx512bf16")

    def on_host(self) -> "Target":
        """This target's vector width and tiles in the host's instructions."""
        return self._replace(cpu=host_cpu())


_X86 = "x86_64-unknown-linux-gnu"
AVX2 = Target(machine.AVX2, Cpu(_X86, "haswell", "+avx2,+fma,+f16c"))
AVX512 = Target(
    machine.AVX512, Cpu(_X86, "skylake-avx512", "+avx512f,+avx512vl,+avx512bw,+avx512dq,+f16c")
)
NEON = Target(machine.NEON, Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"))
BASELINE = Target(machine.BASELINE, Cpu(_X86, "x86-64", ""))
TARGETS = (AVX2, AVX512, NEON, BASELINE)
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # of Linux on AArch64


def with_stack_probes(triple: str) -> str:
    """Windows grows a stack page by page, so a larger frame must touch each in turn.

    There LLVM calls a function for that, even with `"probe-stack"="inline-asm"`. Only for
    CoreCLR, whose calling convention is the same, does it write the loop itself.
    """
    is_windows = triple.startswith("x86_64") and "-windows" in triple
    return "x86_64-pc-windows-coreclr" if is_windows else triple


def _has_arm_dot_products() -> bool:
    if sys.platform != "linux":
        return sys.platform == "darwin"  # all of Apple's do
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return bool(getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)


@functools.cache
@as_kernel_error("LLVM cannot identify the CPU")
def host_cpu() -> Cpu:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform; the CPU's name then decides
        features = ""
    cpu = Cpu(with_stack_probes(llvm.get_process_triple()), llvm.get_host_cpu_name(), features)
    if cpu.is_arm and _has_arm_dot_products():  # which LLVM's list leaves out
        return cpu._replace(features=f"{features},+dotprod".lstrip(","))
    return cpu


@functools.cache
def host_target() -> Target:
    try:
        cpu = host_cpu()
    except KernelError:  # plain PyTorch needs a machine too; linking a kernel raises this again
        return BASELINE
    if cpu.is_arm:
        return NEON.on_host()
    if cpu.has("avx512f") and cpu.has("avx512vl"):
        return AVX512.on_host()
    if cpu.has("avx2") and cpu.has("fma"):
        return AVX2.on_host()
    return BASELINE.on_host()


_override: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def current_target() -> Target:
    return _override.get() or host_target()


def current_machine() -> Machine:
    """One object for each target and number of threads, so plans can be kept by it."""
    return _described(_override.get() or host_target(), threads.count())


@functools.lru_cache(maxsize=64)
def _described(target: Target, thread_count: int) -> Machine:
    found = machine.described(target.machine, capabilities(), thread_count)
    dot_products = frozenset(dtype for dtype, type in TYPE_OF.items() if target.dots(type))
    halves = target.cpu.name == "znver4" and found.vector_bytes == 64
    return dataclasses.replace(found, dot_products=dot_products, halves_vectors=halves)


@contextlib.contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Plan and compile for `target`, whose instructions the host must have."""
    token = _override.set(target)
    try:
        yield
    finally:
        _override.reset(token)
