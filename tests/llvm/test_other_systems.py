"""Cross-compiles kernels for Windows and macOS, and describes their CPUs from mocks."""

import dataclasses
import re
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, pruned, ready
from models.quantized import Layer, Snap, calibrated
from skimconv.backends import llvm
from skimconv.jit import compiler, target
from skimconv.jit.kernel import kernel
from skimconv.jit.target import AVX2, NEON, Cpu, use_target
from skimconv.jit.types import F64, I64, U8
from skimconv.jit.values import intrinsic
from support.algorithms import preferring
from support.kernels import variants_used
from support.tensors import channels_last, random_mask

WINDOWS, MACOS, LINUX = "x86_64-pc-windows-msvc", "arm64-apple-darwin23.6.0", NEON.cpu.triple
ASIMDDP = 1 << 20


def host_cpu_on(system, triple, name, features="", capabilities=0):
    """From what LLVM and Linux would say there."""
    binding = SimpleNamespace(
        get_process_triple=lambda: triple,
        get_host_cpu_name=lambda: name,
        get_host_cpu_features=lambda: SimpleNamespace(flatten=lambda: features),
    )
    library = SimpleNamespace(getauxval=lambda key: capabilities if key == 16 else 0)
    with mock.patch.multiple(target, llvm=binding, sys=SimpleNamespace(platform=system)):
        with mock.patch("ctypes.CDLL", return_value=library):
            return target.host_cpu.__wrapped__()


@pytest.fixture(params=["Windows", "macOS"])
def cpu(request):
    if request.param == "macOS":
        return host_cpu_on("darwin", MACOS, "apple-m1")
    return host_cpu_on("win32", WINDOWS, AVX2.cpu.name, AVX2.cpu.features)


def undefined_symbols(code, cpu):
    """How many a COFF or a Mach-O object needs."""
    if cpu.is_x86:
        machine, sections, symbols = struct.unpack_from("<HH4xI", code)
        assert machine == 0x8664
        relocations = {  # each constant's section also has a name, which none of these uses
            struct.unpack_from("<4xIH", code, start + 10 * number)
            for start, count in struct.iter_unpack("<24xI4xH6x", code[20 : 20 + 40 * sections])
            for number in range(count)
        }
        # IMAGE_REL_AMD64_ADDR64 alone reaches a section that the linker maps over 2 GB away.
        assert {kind for _, kind in relocations} == {1}
        homes = [struct.unpack_from("<12xh", code, symbols + 18 * at)[0] for at, _ in relocations]
        return homes.count(0)
    assert struct.unpack_from("<II", code) == (0xFEEDFACF, 0x0100000C)
    at = 32
    while (command := struct.unpack_from("<8I", code, at))[0] != 0xB:  # LC_DYSYMTAB
        at += command[1]
    return command[7]


def undefined_in(kernel, cpu, *parameters, **named):
    ir = kernel.build(NEON._replace(cpu=cpu), *parameters, **named).code.module()
    return undefined_symbols(compiler.emit_object(ir, cpu), cpu)


@kernel
def with_frame(b, BYTES):
    numbers, frame = b.pointer("numbers", I64), b.stack(I64, BYTES // 8)
    frame[numbers[0]] = 7
    numbers[1] = frame[numbers[1]]


@kernel
def with_library_call(b):
    numbers = b.pointer("numbers", F64)
    numbers[0] = intrinsic("sin", numbers[0])


def test_a_large_frame_on_windows_touches_its_pages_in_turn():
    cpu = host_cpu_on("win32", WINDOWS, AVX2.cpu.name, AVX2.cpu.features)
    probes = r"(\.LBB\w+):\s+addq\s+\$-4096, (%\w+)\s+movb\s+\$0, \(\2\)\s+cmpq.*\s+jne\s+\1"
    assert re.search(probes, with_frame.assembly(AVX2._replace(cpu=cpu), 40_000))
    assert not re.search(probes, with_frame.assembly(AVX2._replace(cpu=cpu), 2000))
    assert undefined_in(with_frame, cpu, 40_000) == 0
    assert undefined_in(with_frame, Cpu(WINDOWS, *cpu[1:]), 40_000) == 1  # the runtime's probe


def test_a_large_frame_runs():
    numbers = torch.tensor([3, 3])
    with_frame(200_000).launch(1, numbers=numbers)
    assert numbers.tolist() == [3, 7]


def test_a_call_of_the_c_library_is_seen(cpu):
    assert undefined_in(with_library_call, cpu) == 1


@pytest.mark.parametrize(
    ("system", "triple", "features", "capabilities", "expected"),
    [
        ("darwin", MACOS, "", 0, "+dotprod"),
        ("linux", LINUX, "+neon,+lse", ASIMDDP | 0xFF, "+neon,+lse,+dotprod"),
        ("linux", LINUX, "+neon", ASIMDDP - 1, "+neon"),
        ("linux", AVX2.cpu.triple, "+sse2", ASIMDDP, "+sse2"),
    ],
)
def test_the_system_tells_of_arms_dot_product(system, triple, features, capabilities, expected):
    cpu = host_cpu_on(system, triple, "generic", features, capabilities)
    assert cpu.features == expected
    assert NEON._replace(cpu=cpu).dots(U8) == ("dotprod" in expected)


def run_each_family():
    x, mask = channels_last(torch.randn(1, 16, 12, 12)), random_mask(12, 12, share=0.2)
    dense, thin = nn.Conv2d(16, 16, 3, padding=1), pruned(nn.Conv2d(16, 16, 3, padding=1), 0.9)
    depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
    for name, model in {
        "direct": dense,
        "winograd_2x2": dense,
        "pruned_tiles": thin,
        "strips": thin,
        "depthwise_lines": depthwise,
        "few_outputs": nn.Conv2d(16, 1, 3),
        "matrix": nn.Conv2d(16, 32, 1),
        "matvec": nn.Sequential(nn.AdaptiveAvgPool2d(1), pruned(nn.Conv2d(16, 32, 1), 0.9)),
        "resample": Lambda(lambda x: F.interpolate(x, scale_factor=2).softmax(1).tanh()),
        "dots": calibrated(nn.Sequential(Snap(), Layer(dense), Snap()), x),
    }.items():
        with preferring(name):
            sc.optimize(ready(model))(x)
    sc.Masked(dense)(x, mask=mask)
    sc.conv(x, depthwise.weight, groups=16)
    sc.max_pool(x, 2)
    sc.Blocks(mask, size=4, halo=1).gather(x)
    sc.nn.SubmanifoldConv3d(4, 16, 3)(
        sc.voxelize(torch.rand(9, 3), 0.2, features=x[0, :9, 0, :4])[0]
    )
    with preferring("scatter"):
        sc.conv(x, sc.PrunedWeight.from_dense(thin.weight))


@pytest.fixture(scope="module")
def variants():
    # A machine of its own has no plans yet, so they all ask for their kernels.
    own = NEON.on_host()._replace(machine=dataclasses.replace(NEON.machine))
    with use_target(own), sc.backend("llvm"), variants_used() as used:
        run_each_family()
    return used


def test_every_family_needs_no_library(cpu, variants):
    families = {each.parent.name for each in Path(llvm.__file__).parent.glob("*/*kernel.py")}
    reached = {Path(each._generate.__code__.co_filename).parent.name for each, *_ in variants}
    assert reached == families | {"jit"}
    for each, parameters, named in variants:
        assert undefined_in(each, cpu, *parameters, **dict(named)) == 0, each._generate
