"""The `@kernel` decorator: build, compile or fetch, and launch."""

import os
import sys
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec

import numpy as np
from torch import Tensor

from skimconv.backends.llvm.jit import cache, compiler, threads
from skimconv.backends.llvm.jit.builder import Builder, Header, Kind
from skimconv.backends.llvm.jit.target import Target, current_target
from skimconv.backends.llvm.jit.types import TYPE_OF

P = ParamSpec("P")

CACHE_LINE = 64
_KEPT_SCRATCH_BYTES = 32 << 20

statistics: Counter[str] = Counter()  # variants "built" in this process; of those, "compiled"
_local = threading.local()


def _scratch(size: int) -> tuple[object, int]:
    """An owner and an aligned address. Kept between launches, since fresh pages are slow."""
    kept: tuple[int, object, int] | None = getattr(_local, "scratch", None)
    if kept is None or kept[0] < size:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        kept = (size, memory, -(-memory.ctypes.data // CACHE_LINE) * CACHE_LINE)
        if size <= _KEPT_SCRATCH_BYTES:
            _local.scratch = kept
    return kept[1:]


class Variant:
    """A kernel with its compile-time parameters fixed, ready to launch."""

    def __init__(self, title: str, builder: Builder) -> None:
        self._title = title
        self._parameters = builder.parameters
        ir, machine = builder.code.module(), builder.target.machine
        key = cache.key_of(ir, *machine, compiler.VERSION, compiler.PIPELINE)
        object_code = cache.read(key)
        if object_code is None:
            object_code = compiler.emit_object(ir, machine)
            statistics["compiled"] += 1
            cache.write(key, object_code)
        self._code = compiler.load(object_code)
        statistics["built"] += 1
        shown = os.environ.get("SKIMCONV_DEBUG", "").split(",")
        self._is_shown = any(name in shown for name in ("1", title.partition("(")[0]))
        if self._is_shown:
            _show(f"IR of {title}", ir)
            _show(f"assembly of {title}", compiler.emit_assembly(ir, machine))

    def launch(self, tasks: int, **arguments: Any) -> None:
        """Run `tasks` tasks and wait for them. The caller has checked all sizes and devices."""
        assert len(arguments) == len(self._parameters), f"wrong arguments for {self._title}"
        if tasks == 0:
            return
        words = [0] * len(Header)
        scratch_bytes = 0
        for name, kind, element in self._parameters:
            value = arguments[name]
            if kind is Kind.INTEGER:
                words.append(value)
            elif kind is Kind.SCRATCH:
                words.append(scratch_bytes)
                scratch_bytes += -(-value * element.size // CACHE_LINE) * CACHE_LINE
            elif isinstance(value, Tensor):
                assert TYPE_OF[value.dtype] == element, f"{name} is {value.dtype}, not {element}"
                words.append(value.data_ptr())
            else:
                words.append(0 if value is None else value.buffer_info()[0])
        team = min(tasks, threads.count())
        _owner, words[Header.SCRATCH] = _scratch(team * scratch_bytes)
        words[Header.SCRATCH_BYTES_PER_THREAD] = scratch_bytes
        words[Header.TASKS] = tasks
        if self._is_shown:
            self._show_plan(tasks, team, arguments)
        block = array("q", words)
        threads.run(self._code, block.buffer_info()[0], team)

    def _show_plan(self, tasks: int, team: int, arguments: dict[str, Any]) -> None:
        lines = [f"{tasks} tasks on {team} threads"]
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                lines.append(f"{name} = {value.dtype} {list(value.shape)} by {value.stride()}")
            else:
                lines.append(f"{name} = {value}")
        _show(f"plan of {self._title}", "\n".join(lines))


def _show(heading: str, text: str) -> None:
    sys.stderr.write(f"---- {heading}\n{text}\n")


class Kernel(Generic[P]):
    """Call it with compile-time parameters for the variant that fits the current target."""

    def __init__(self, generate: Callable[Concatenate[Builder, P], None]) -> None:
        self._generate = generate
        self._variants: dict[Hashable, Variant] = {}
        self.__doc__ = generate.__doc__

    def build(self, target: Target, /, *parameters: P.args, **named: P.kwargs) -> Builder:
        builder = Builder(target)
        self._generate(builder, *parameters, **named)
        return builder

    def assembly(self, target: Target, /, *parameters: P.args, **named: P.kwargs) -> str:
        """Cross-compile for any target."""
        ir = self.build(target, *parameters, **named).code.module()
        return compiler.emit_assembly(ir, target.machine)

    def __call__(self, *parameters: P.args, **named: P.kwargs) -> Variant:
        target = current_target()
        key = (target, parameters, *named.items())
        variant = self._variants.get(key)
        if variant is None:
            listed = [*map(repr, parameters), *(f"{name}={named[name]!r}" for name in named)]
            title = f"{self._generate.__name__}({', '.join(listed)}) for {target.name}"
            with compiler.lock:
                if key not in self._variants:
                    self._variants[key] = Variant(title, self.build(target, *parameters, **named))
            variant = self._variants[key]
        return variant


def kernel(generate: Callable[Concatenate[Builder, P], None]) -> Kernel[P]:
    return Kernel(generate)
