"""LLVM itself: optimising, emitting and linking. No other module compiles or loads code."""

import functools
import itertools
import os
import sys
import threading
from typing import Any, NamedTuple

from skimconv.core import private
from skimconv.core.failure import as_kernel_error
from skimconv.jit.binding import llvm
from skimconv.jit.target import Cpu, host_cpu

# Kernels vectorise and unroll themselves, so a short list of clean-ups is all that they need.
PIPELINE = "sroa simplify_cfg loop_rotate instruction_combine jump_threading simplify_cfg"

# A child forked in mid-compilation would inherit held locks and half-built LLVM state.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # llvmlite's own is also taken outside ours, whenever the collector frees one of its objects.
    # They are acquired in the reverse of this order.
    for each in *private.llvmlite_locks(), lock:
        os.register_at_fork(
            before=each.acquire, after_in_parent=each.release, after_in_child=each.release
        )

_library_numbers = itertools.count()


class Loaded(NamedTuple):
    """Linked code. The addresses are valid while `owner` lives."""

    kernel: int
    microtask: int
    owner: object


@functools.cache
def version() -> str:
    with as_kernel_error("llvmlite does not tell its version"):
        of_llvm = ".".join(map(str, llvm.llvm_version_info))
        return f"llvmlite {sys.modules['llvmlite'].__version__}, LLVM {of_llvm}"


@functools.cache
def _target_machine(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # On Windows a kernel's constants may land anywhere (see `_linker`), so addresses are whole.
    reloc, model = ("static", "large") if "-windows" in cpu.triple else ("pic", "small")
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=cpu.name, features=cpu.features, opt=2, reloc=reloc, codemodel=model
    )


def _optimised(ir: str, cpu: Cpu) -> Any:
    target_machine = _target_machine(cpu)
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.data_layout = str(target_machine.target_data)
    module.verify()  # raises, where compiling invalid IR would abort the process
    passes = llvm.create_new_module_pass_manager()
    for name in PIPELINE.split():
        getattr(passes, f"add_{name}_pass")()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    passes.run(module, llvm.create_pass_builder(target_machine, options))
    return module


def emit_object(ir: str, cpu: Cpu) -> bytes:
    with lock, as_kernel_error("LLVM cannot compile a kernel"):
        return bytes(_target_machine(cpu).emit_object(_optimised(ir, cpu)))


def emit_assembly(ir: str, cpu: Cpu) -> str:
    with lock:
        return str(_target_machine(cpu).emit_assembly(_optimised(ir, cpu)))


@functools.cache
def _linker() -> Any:
    """JITLink gives an object one mapping.

    The older linker maps each section by itself, and aborts if they land more than 2 GB apart.
    llvmlite has only that one on Windows.
    """
    machine = _target_machine(host_cpu())
    return llvm.create_lljit_compiler(machine, use_jit_link=sys.platform != "win32")


def load(object_code: bytes) -> Loaded:
    with lock, as_kernel_error("LLVM cannot link a kernel"):
        with as_kernel_error("the system refuses executable memory"):
            llvm.check_jit_execution()  # where the linker would abort the process
        library = (
            llvm.JITLibraryBuilder()
            .add_object_img(object_code)
            .add_current_process()
            .export_symbol("skimconv_kernel")
            .export_symbol("skimconv_microtask")
            .link(_linker(), f"kernel{next(_library_numbers)}")
        )
        return Loaded(library["skimconv_kernel"], library["skimconv_microtask"], library)
