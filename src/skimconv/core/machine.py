"""All that plans and estimates know of the hardware, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A block of accumulators in registers: `rows` by `vectors` vectors of channels."""

    rows: int
    vectors: int


class TorchRates(NamedTuple):
    """Multiply-adds in a cycle of one core, in PyTorch's convolutions of one dtype."""

    dense: float
    depthwise: float


@dataclass(frozen=True, eq=False)
class Machine:
    name: str
    vector_bytes: int
    registers: int
    tiles: tuple[Tile, ...]  # the most efficient first; none spills
    fma_per_cycle: float  # whole vectors
    torch_rates: Mapping[torch.dtype, TorchRates]
    torch_sums_directly: bool = True  # or it may take Winograd's algorithm unasked
    expands: bool = False  # one instruction spreads a vector's lanes as a mask says
    halves_vectors: bool = False  # its multipliers take each vector in two steps
    dot_products: frozenset[torch.dtype] = frozenset()  # the narrow dtypes that have one
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    threads: int = 1
    hertz: float = 3e9

    def lanes(self, dtype: torch.dtype) -> int:
        """Narrow elements are widened as they are loaded."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def tiles_for(self, dtype: torch.dtype) -> tuple[Tile, ...]:
        """Widening float16 takes two more registers, so a tile that leaves none loses a row."""
        spare = 3 if dtype == torch.float16 else 1
        return tuple(
            Tile(min(rows, (self.registers - spare) // vectors - 1), vectors)
            for rows, vectors in self.tiles
        )

    def dot_tiles(self, dtype: torch.dtype) -> tuple[Tile, ...]:
        """Without the instruction, each operand is split in two registers."""
        if dtype in self.dot_products:
            return self.tiles
        return tuple(
            Tile(min(rows, (self.registers - 4) // vectors - 2), vectors)
            for rows, vectors in self.tiles
        )

    def seconds(self, cycles: float) -> float:
        """For work that all threads share."""
        return cycles / (self.hertz * self.threads)


def _rates(dense: float, depthwise: float) -> dict[torch.dtype, TorchRates]:
    """From float32's. oneDNN has no float64, nor 16-bit kernels without instructions for them."""
    rates = dict.fromkeys((torch.bfloat16, torch.float16), TorchRates(0.45, 0.08))
    rates[torch.float64] = TorchRates(dense / 3, 0.08)
    return rates | {torch.float32: TorchRates(dense, depthwise)}


# The rates of AVX2 and AVX-512, like the constants of the estimates, were fitted to the timings of
# `benchmarks.estimates` on one Skylake Xeon. The others follow the vector width.
AVX2 = Machine("AVX2", 32, 16, (Tile(6, 2), Tile(4, 3), Tile(8, 1)), 2, _rates(10, 5.3))
AVX512 = Machine(
    "AVX-512",
    64,
    32,
    (Tile(6, 4), Tile(8, 3), Tile(8, 2), Tile(8, 1)),
    2,
    _rates(17.5, 9.6),
)
NEON = Machine("NEON", 16, 32, (Tile(5, 4), Tile(6, 3), Tile(8, 2), Tile(8, 1)), 2, _rates(5, 2.5))
# Without FMA each product needs a register of its own.
BASELINE = Machine("baseline", 16, 16, (Tile(4, 2), Tile(8, 1)), 1, _rates(2.5, 1.5))
# On a GPU estimates only rank the algorithms, where they cannot be timed.
GPU = replace(AVX512, name="GPU", torch_sums_directly=False)

# With each of these, PyTorch runs that dtype so many times as fast as float32. The last one counts.
_NATIVE = (
    ("avx512_bw", torch.bfloat16, 0.27),
    ("avx_ne_convert", torch.bfloat16, 0.9),
    ("avx_ne_convert", torch.float16, 0.9),
    ("bf16", torch.bfloat16, 2.0),
    ("fp16_arith", torch.float16, 2.0),
    ("avx512_bf16", torch.bfloat16, 2.0),
    ("avx512_fp16", torch.float16, 1.0),
    ("amx_bf16", torch.bfloat16, 6.0),
    ("amx_fp16", torch.float16, 6.0),
)


def described(base: Machine, facts: Mapping[str, object], threads: int) -> Machine:
    """`base` with the caches and instructions in `facts`, as `torch.cpu.get_capabilities` has them.

    A cache that is much larger than usual is shared between cores, so only a part of it counts.
    """
    rates, plain = dict(base.torch_rates), base.torch_rates[torch.float32]
    for instructions, dtype, speed in _NATIVE:
        if facts.get(instructions):
            rates[dtype] = TorchRates(plain.dense * speed, plain.depthwise * min(speed, 1))

    def size(name: str, usual: int, most: int) -> int:
        given = facts.get(name)
        return min(given, most) if isinstance(given, int) and given > 0 else usual

    return replace(
        base,
        torch_rates=rates,
        expands=base.vector_bytes == 64 and bool(facts.get("avx512_f")),
        l1_bytes=size("l1d_cache_size", base.l1_bytes, 64 << 10),
        l2_bytes=size("l2_cache_size", base.l2_bytes, 1 << 20),
        threads=threads,
    )
