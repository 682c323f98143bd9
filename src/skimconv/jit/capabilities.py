"""The CPU's caches and instructions, under the names of `torch.cpu.get_capabilities`.

PyTorch has that since 2.11. Before, those that estimates use come from LLVM and the system.
"""

import ctypes
import functools
import platform
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from skimconv.jit.binding import llvm

_X86_IN_LLVM = {
    "amx_bf16": "amx-bf16",
    "amx_fp16": "amx-fp16",
    "avx512_bf16": "avx512bf16",
    "avx512_bw": "avx512bw",
    "avx512_f": "avx512f",
    "avx512_fp16": "avx512fp16",
    "avx512_vnni": "avx512vnni",
    "avx_ne_convert": "avxneconvert",
    "avx_vnni": "avxvnni",
}
# LLVM does not list these for an ARM host.
_ARM_IN_LINUX = {"bf16": "bf16", "dot": "asimddp", "fp16_arith": "asimdhp"}
_ARM_IN_MACOS = {"bf16": "FEAT_BF16", "dot": "FEAT_DotProd", "fp16_arith": "FEAT_FP16"}
_CACHES = {1: "l1d_cache_size", 2: "l2_cache_size"}


@functools.cache
def capabilities() -> Mapping[str, object]:
    ask_torch = getattr(torch.cpu, "get_capabilities", found_without_torch)
    return ask_torch()


def found_without_torch() -> Mapping[str, object]:
    if sys.platform == "darwin":
        caches = {_CACHES[1]: _sysctl("hw.l1dcachesize"), _CACHES[2]: _sysctl("hw.l2cachesize")}
    elif sys.platform == "win32":
        caches = caches_in_windows_records(_windows_records())
    else:
        caches = caches_in_sysfs(Path("/sys/devices/system/cpu/cpu0/cache"))
    return {**caches, **_instructions()}


def _instructions() -> dict[str, bool]:
    if platform.machine().lower() not in ("aarch64", "arm64"):
        try:
            features = llvm.get_host_cpu_features()
        except (RuntimeError, AttributeError):  # LLVM cannot list them on every platform
            return {}
        return {name: bool(features.get(theirs)) for name, theirs in _X86_IN_LLVM.items()}
    if sys.platform == "darwin":
        return {name: _sysctl(f"hw.optional.arm.{key}") > 0 for name, key in _ARM_IN_MACOS.items()}
    return arm_instructions_in_cpuinfo(_text(Path("/proc/cpuinfo")))


def arm_instructions_in_cpuinfo(text: str) -> dict[str, bool]:
    """Those that every core has."""
    cores = [line.split() for line in text.splitlines() if line.startswith("Features")] or [[]]
    return {name: all(word in core for core in cores) for name, word in _ARM_IN_LINUX.items()}


def caches_in_sysfs(folder: Path) -> dict[str, int]:
    sizes = {}
    for cache in folder.glob("index*"):
        level, kind, size = (_text(cache / name) for name in ("level", "type", "size"))
        kibibytes = size.removesuffix("K")
        if level in ("1", "2") and kind != "Instruction" and kibibytes.isdigit():
            sizes[_CACHES[int(level)]] = int(kibibytes) << 10
    return sizes


def caches_in_windows_records(records: bytes) -> dict[str, int]:
    """Each is a `SYSTEM_LOGICAL_PROCESSOR_INFORMATION` of a 64-bit process."""
    relation_cache, instruction_cache = 2, 1
    return {
        _CACHES[level]: size
        for cores, relation, level, size, kind in struct.iter_unpack("<QI4xB3xII4x", records)
        if cores & 1 and relation == relation_cache and level in _CACHES
        if kind != instruction_cache
    }


def _windows_records() -> bytes:
    ask, length = vars(ctypes)["windll"].kernel32.GetLogicalProcessorInformation, ctypes.c_uint32()
    ask(None, ctypes.byref(length))
    records = ctypes.create_string_buffer(length.value)
    return records.raw if ask(records, ctypes.byref(length)) else b""


def _sysctl(name: str) -> int:
    """0 where macOS does not know the name."""
    value, length = ctypes.c_int64(), ctypes.c_size_t(8)
    ask = ctypes.CDLL(None).sysctlbyname
    ask(name.encode(), ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t())
    return value.value


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
