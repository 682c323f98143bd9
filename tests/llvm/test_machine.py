"""What `described` makes of the facts that PyTorch reports about a CPU."""

import pytest
import torch

from skimconv.core.machine import AVX2, AVX512, BASELINE, NEON, described
from skimconv.jit import target, threads
from support.tensors import DTYPES

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("base", [AVX2, AVX512, NEON, BASELINE], ids=lambda base: base.name)
def test_without_facts_only_the_threads_change(base):
    assert vars(described(base, {}, 5)) == vars(base) | {"threads": 5}
    assert set(base.torch_rates) == set(DTYPES)


def test_caches_are_taken_as_reported():
    found = described(AVX2, {"l1d_cache_size": 48 << 10, "l2_cache_size": 256 << 10}, 1)
    assert (found.l1_bytes, found.l2_bytes) == (48 << 10, 256 << 10)


def test_only_a_part_of_a_shared_cache_counts():
    found = described(NEON, {"l1d_cache_size": 192 << 10, "l2_cache_size": 16 << 20}, 8)
    assert NEON.l1_bytes <= found.l1_bytes < 192 << 10
    assert NEON.l2_bytes <= found.l2_bytes <= 2 << 20


@pytest.mark.parametrize("size", [0, -1, None, "32K"])
def test_unknown_cache_sizes_leave_the_usual_ones(size):
    found = described(AVX2, {"l1d_cache_size": size, "l2_cache_size": size}, 1)
    assert (found.l1_bytes, found.l2_bytes) == (AVX2.l1_bytes, AVX2.l2_bytes)


@pytest.mark.parametrize(
    ("base", "instructions", "faster"),
    [
        (AVX2, "avx_ne_convert", {BF16, F16}),
        (AVX512, "avx512_bw", {BF16}),
        (AVX512, "avx512_bf16", {BF16}),
        (AVX512, "avx512_fp16", {F16}),
        (AVX512, "amx_bf16", {BF16}),
        (AVX512, "amx_fp16", {F16}),
        (NEON, "bf16", {BF16}),
        (NEON, "fp16_arith", {F16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_instructions_speed_up_their_own_dtypes(base, instructions, faster):
    before = dict(base.torch_rates)
    rates = described(base, {instructions: True}, 1).torch_rates
    assert {dtype for dtype in DTYPES if rates[dtype] != before[dtype]} == faster
    assert all(rates[dtype].dense > before[dtype].dense for dtype in faster)
    assert described(base, {instructions: False}, 1).torch_rates == base.torch_rates == before


def test_the_best_instructions_count():
    def rates(*names):
        return described(AVX512, dict.fromkeys(names, True), 1).torch_rates[BF16]

    assert rates("amx_bf16", "avx512_bf16", "avx512_bw") == rates("amx_bf16")
    assert rates("amx_bf16").dense > rates("avx512_bf16").dense > rates("avx512_bw").dense
    assert rates("amx_bf16").depthwise <= AVX512.torch_rates[F32].depthwise  # it has no matrices


def test_one_machine_for_each_target_and_number_of_threads(set_threads):
    set_threads(3)
    first = target.current_machine()
    assert first.threads == threads.count()
    with target.use_target(target.NEON.on_host()):
        assert target.current_machine().tiles == NEON.tiles
    set_threads(1)
    assert target.current_machine().threads == 1
    set_threads(3)
    assert target.current_machine() is first
