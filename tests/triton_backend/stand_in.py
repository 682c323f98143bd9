"""Triton's real JIT, compiler and launcher on a card that is not there.

Tensors are the CPU's and no kernel runs, so results are garbage. But what is compiled, the
registers that it takes, the arguments that the launcher accepts and the launches are real. For
AMD's cards it stops after compiling.

It takes a process of its own, because the tests' has Triton's interpreter in place of its compiler.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import skimconv as sc


class Target(NamedTuple):
    backend: str
    architecture: int | str
    warp: int
    shared_bytes: int  # of a program


TARGETS = {
    # Code for sm_80 also runs on sm_86 and sm_89, which have the least shared memory.
    "sm_80": Target("cuda", 80, 32, 99 << 10),
    "sm_90": Target("cuda", 90, 32, 227 << 10),
    "gfx942": Target("hip", "gfx942", 64, 64 << 10),
}


class Variant(NamedTuple):
    kernel: str
    constants: dict  # its arguments in capitals, and `num_warps`, as text unless they are integers
    shared_bytes: int
    registers: int | None  # of a thread, on NVIDIA's cards
    spilled_bytes: int | None
    ttir: str
    assembly: str  # PTX or AMDGCN


def on_stand_in(target, function, *arguments):
    """What `function(card, *arguments)` returns in a new process, under `sc.backend("triton")`.

    The function must stand at the top level of a module of the tests.
    """
    tests = Path(__file__).parents[1]
    module = Path(sys.modules[function.__module__].__file__).relative_to(tests).with_suffix("")
    call = target, ".".join(module.parts), function.__name__, arguments
    paths = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        environment = {"TRITON_CACHE_DIR": folder, **os.environ}
        environment |= {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
        command = [sys.executable, "-c", f"import {__name__} as s; s._serve({folder!r})"]
        done = subprocess.run(
            command, input=pickle.dumps(call), env=environment, capture_output=True, check=False
        )
        assert done.returncode == 0, done.stderr.decode()[-4000:]
        return pickle.loads(Path(folder, "result").read_bytes())


def _serve(folder):
    target, module, name, arguments = pickle.load(sys.stdin.buffer)
    card = StandIn(target, folder)
    with sc.backend("triton"):
        result = getattr(importlib.import_module(module), name)(card, *arguments)
    Path(folder, "result").write_bytes(pickle.dumps(result))


class StandIn:
    """Making one puts it in place of the card for the rest of the process."""

    def __init__(self, target, folder, processors=1):
        import triton

        from skimconv.backends import triton as backend
        from skimconv.backends.triton import launch

        self.variants = []  # in the order of their compilation
        self._target, self._seen = TARGETS[target], set()
        is_amd = self._target.backend == "hip"
        self._library = None if is_amd else _built_library(folder, self._target)
        triton.runtime.driver.set_active(_driver(self._target))
        launch.card_of = lambda device: launch.Card(processors, is_amd)
        backend.obstacle = lambda device: None
        torch.cuda.current_device = lambda: None  # the index of the CPU
        run = triton.JITFunction.run

        def recorded(kernel, **named):
            built = run(kernel, **named)
            if built is not None and built.hash not in self._seen:
                self._seen.add(built.hash)
                self.variants.append(_described(built, named))
            return {named["grid"]: lambda *_: None} if built is None or is_amd else built

        triton.JITFunction.run = recorded

    def launches(self, call):
        """How many reach the driver during `call()`."""
        counter = ctypes.c_long.in_dll(self._library, "launches")
        before = counter.value
        call()
        return counter.value - before

    @contextlib.contextmanager
    def only_counting(self):
        """Yields a set that gathers (kernel, key) of each new variant, in place of compiling it."""
        import triton

        wanted = set()

        def skip(*, key, fn, **_):
            wanted.add((fn.jit_function.__name__, key))
            return True

        with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", skip):
            yield wanted


def _built_library(folder, target):
    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    options = "-shared", "-fPIC", f"-Wl,-soname,{path.name}"
    subprocess.run([os.environ.get("CC", "cc"), *options, "-o", path, source], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library = ctypes.CDLL(str(path))  # first, so that its name finds this one
    ctypes.c_int.in_dll(library, "shared_bytes").value = target.shared_bytes
    return library


def _driver(target):
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver() if target.backend == "cuda" else mock.NonCallableMock(spec=[])
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_current_target = lambda: GPUTarget(*target[:3])
    return driver


def _described(built, arguments):
    constants = {
        name: value if isinstance(value, int) else str(value)
        for name, value in arguments.items()
        if name.isupper() or name == "num_warps"
    }
    is_amd = "amdgcn" in built.asm
    usage = (None, None) if is_amd else _usage(built.asm["cubin"], built.asm["ptx"])
    code = built.asm["ttir"], built.asm["amdgcn" if is_amd else "ptx"]
    return Variant(built.name, constants, built.metadata.shared, *usage, *code)


def _usage(cubin, ptx):
    """Registers, and the bytes of the stack; less an array that LLVM declares and never uses."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.search(rf"\b{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))
    is_used = re.search(r"\b(ld|st|cvta)\.local", ptx)
    unused = [] if is_used else re.findall(r"__local_depot\d+\[(\d+)\]", ptx)
    return registers, stack - sum(map(int, unused))
