"""Where PyTorch does not report the CPU's caches and instructions, the same ones are found."""

import struct

import pytest
import torch

from skimconv.core.machine import AVX2, AVX512, NEON, described
from skimconv.jit import capabilities


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="nothing to compare with")
def test_what_is_found_is_what_pytorch_reports():
    found, reported = capabilities.found_without_torch(), torch.cpu.get_capabilities()
    assert {name: value for name, value in found.items() if isinstance(value, bool)} == {
        name: reported[name] for name, value in found.items() if isinstance(value, bool)
    }
    for base in AVX2, AVX512, NEON:
        assert vars(described(base, found, 1)) == vars(described(base, reported, 1))


def test_without_pytorchs_report_they_are_found(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    found = capabilities.capabilities.__wrapped__()
    assert found == capabilities.found_without_torch()
    assert "avx512_f" in found or "dot" in found


def test_caches_of_linux(tmp_path):
    caches = ("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "1280K")
    for number, cache in enumerate([*caches, ("3", "Unified", "32768K"), ("2", "Unified")]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size"), cache, strict=False):
            (folder / name).write_text(text + "\n")
    expected = {"l1d_cache_size": 48 << 10, "l2_cache_size": 1280 << 10}
    assert capabilities.caches_in_sysfs(tmp_path) == expected
    assert capabilities.caches_in_sysfs(tmp_path / "absent") == {}


def test_caches_of_windows():
    def cache(cores, level, size, kind, relation=2):
        return struct.pack("@QiiBBHIii", cores, relation, 0, level, 8, 64, size, kind, 0)

    first_core = cache(3, 1, 48 << 10, 2), cache(3, 1, 32 << 10, 1), cache(3, 2, 2 << 20, 0)
    others = cache(4, 1, 32 << 10, 2), cache(7, 3, 30 << 20, 0), cache(3, 1, 0, 0, relation=0)
    found = capabilities.caches_in_windows_records(b"".join(first_core + others))
    assert found == {"l1d_cache_size": 48 << 10, "l2_cache_size": 2 << 20}


def test_an_arm_instruction_counts_if_every_core_has_it():
    cores = "fp asimd asimdhp asimddp bf16", "fp asimd asimdhp asimddp svebf16"
    text = "".join(f"processor\t: 0\nFeatures\t: {each}\n\n" for each in cores)
    found = capabilities.arm_instructions_in_cpuinfo(text)
    assert found == {"bf16": False, "dot": True, "fp16_arith": True}
    assert not any(capabilities.arm_instructions_in_cpuinfo("").values())
