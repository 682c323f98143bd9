"""What kernels are compiled for: a CPU, and the register tiles that suit it."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding as llvm

from skimconv.jit.types import F16, Type


class Cpu(NamedTuple):
    """A CPU as LLVM names it."""

    triple: str
    name: str
    features: str

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","


class Tile(NamedTuple):
    """A block of sums held in registers: `rows` by `vectors` vectors of channels."""

    rows: int
    vectors: int


class Target(NamedTuple):
    name: str
    cpu: Cpu
    vector_bytes: int
    registers: int
    tiles: tuple[Tile, ...]  # the most efficient first; all are free of spills on `cpu`

    def lanes(self, type: Type) -> int:
        return self.vector_bytes // type.widened.size

    def tiles_for(self, type: Type) -> tuple[Tile, ...]:
        """Widening float16 takes two more registers, so a tile that leaves none loses a row."""
        spare = 3 if type == F16 else 1
        return tuple(
            Tile(min(rows, (self.registers - spare) // vectors - 1), vectors)
            for rows, vectors in self.tiles
        )

    def on_host(self) -> "Target":
        """This target's vector width and tiles in the host's instructions."""
        return self._replace(cpu=host_cpu())


_X86 = "x86_64-unknown-linux-gnu"
AVX2 = Target(
    "AVX2",
    Cpu(_X86, "haswell", "+avx2,+fma,+f16c"),
    vector_bytes=32,
    registers=16,
    tiles=(Tile(6, 2), Tile(4, 3), Tile(8, 1)),
)
AVX512 = Target(
    "AVX-512",
    Cpu(_X86, "skylake-avx512", "+avx512f,+avx512vl,+avx512bw,+avx512dq,+f16c"),
    vector_bytes=64,
    registers=32,
    tiles=(Tile(6, 4), Tile(8, 3), Tile(8, 2), Tile(8, 1)),
)
NEON = Target(
    "NEON",
    Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    vector_bytes=16,
    registers=32,
    tiles=(Tile(5, 4), Tile(6, 3), Tile(8, 2), Tile(8, 1)),
)
# Without FMA each product needs a register of its own.
BASELINE = Target(
    "baseline",
    Cpu(_X86, "x86-64", ""),
    vector_bytes=16,
    registers=16,
    tiles=(Tile(4, 2), Tile(8, 1)),
)
TARGETS = (AVX2, AVX512, NEON, BASELINE)


@functools.cache
def host_cpu() -> Cpu:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform; the CPU's name then decides
        features = ""
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def host_target() -> Target:
    cpu = host_cpu()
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


@contextlib.contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Plan and compile for `target`, whose instructions the host must have."""
    token = _override.set(target)
    try:
        yield
    finally:
        _override.reset(token)
