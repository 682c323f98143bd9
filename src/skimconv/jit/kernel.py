"""The `@kernel` decorator: build, compile or fetch, and launch."""

import os
import reprlib
import sys
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec

import numpy as np
from torch import Tensor

from skimconv.jit import cache, compiler, threads
from skimconv.jit.builder import Builder, Kind
from skimconv.jit.tables import word_of
from skimconv.jit.target import Target, current_target
from skimconv.jit.threads import Header

P = ParamSpec("P")

CACHE_LINE = 64
_KEPT_SCRATCH_BYTES = 16 << 20  # for each thread
_TASKS, _SCRATCH, _PITCH = map(int, (Header.TASKS, Header.SCRATCH, Header.SCRATCH_BYTES_PER_THREAD))

statistics: Counter[str] = Counter()  # variants "built" in this process; of those, "compiled"


class Scratch(NamedTuple):
    """A part for each seat of a team. `address` is valid while `owner` lives."""

    team: int
    owner: "np.ndarray[Any, Any]"
    address: int
    bytes_per_thread: int


class _Local(threading.local):
    scratch: Scratch | None = None


_local = _Local()


def new_scratch(team: int, size: int) -> Scratch:
    memory = np.empty(team * size + CACHE_LINE, np.uint8)
    return Scratch(team, memory, -(-memory.ctypes.data // CACHE_LINE) * CACHE_LINE, size)


def scratch_for(team: int, size: int) -> Scratch:
    """Kept between launches, so that each thread finds its part mapped and in its own cache."""
    kept = _local.scratch
    if kept is not None and team <= kept.team and size <= kept.bytes_per_thread:
        return kept
    if size > _KEPT_SCRATCH_BYTES:
        return new_scratch(team, size)
    if kept is not None:
        team, size = max(team, kept.team), max(size, kept.bytes_per_thread)
    _local.scratch = new_scratch(team, size)
    return _local.scratch


class Variant:
    """A kernel with its compile-time parameters fixed, ready to launch."""

    def __init__(self, title: str, builder: Builder) -> None:
        self.title = title
        self.parameters = builder.parameters
        ir, cpu = builder.code.module(), builder.target.cpu
        key = cache.key_of(ir, *cpu, compiler.version(), compiler.PIPELINE)
        object_code = cache.read(key)
        if object_code is None:
            object_code = compiler.emit_object(ir, cpu)
            statistics["compiled"] += 1
            cache.write(key, object_code)
        self.code = compiler.load(object_code)
        statistics["built"] += 1
        shown = os.environ.get("SKIMCONV_DEBUG", "").split(",")
        self.is_shown = any(name in shown for name in ("1", title.partition("(")[0]))
        if self.is_shown:
            _show(f"IR of {title}", ir)
            _show(f"assembly of {title}", compiler.emit_assembly(ir, cpu))

    def prepare(self, **fixed: Any) -> "Launch":
        """Fix every scratch size, and the arguments that do not change between launches."""
        return Launch(self, fixed)

    def launch(self, tasks: int, **arguments: Any) -> None:
        Launch(self, arguments)(tasks)


class Launch:
    """A variant with most of its arguments laid out, so that a warm call costs microseconds."""

    def __init__(self, variant: Variant, fixed: dict[str, Any]) -> None:
        self._variant, self._fixed = variant, fixed  # which also keeps the tables alive
        self._open: dict[str, int] = {}
        words, self.scratch_bytes = [0] * len(Header), 0
        for name, kind, element in variant.parameters:
            if kind is Kind.SCRATCH:
                words.append(self.scratch_bytes)
                self.scratch_bytes += -(-fixed[name] * element.size // CACHE_LINE) * CACHE_LINE
            else:
                if name not in fixed:
                    self._open[name] = len(words)
                words.append(word_of(fixed.get(name)))
        assert len(fixed) + len(self._open) == len(variant.parameters), "unknown argument"
        self._words = array("q", words)

    def fixing(self, **more: Any) -> "Launch":
        """The same with more arguments fixed. Names that the kernel does not have are ignored."""
        return Launch(self._variant, self._fixed | {n: more[n] for n in self._open if n in more})

    def tensors(self) -> dict[str, Tensor]:
        """Among the fixed arguments."""
        return {name: each for name, each in self._fixed.items() if isinstance(each, Tensor)}

    def opening(self, names: Collection[str]) -> "Launch":
        """The same with these arguments left to each launch."""
        return Launch(self._variant, {n: each for n, each in self._fixed.items() if n not in names})

    def place_of(self, name: str) -> int:
        """Among the `words`, of an open argument."""
        return self._open[name]

    def __call__(self, tasks: int, **arguments: Any) -> None:
        """Run `tasks` tasks and wait. The caller has checked all sizes, dtypes and devices."""
        if tasks == 0:
            return
        team = min(tasks, threads.count()) if tasks > 1 else 1
        self.on(scratch_for(team, self.scratch_bytes), team, tasks, arguments)

    def on(self, scratch: Scratch, team: int, tasks: int, arguments: dict[str, Any]) -> None:
        words = self.words(tasks)
        words[_SCRATCH], words[_PITCH] = scratch.address, scratch.bytes_per_thread
        for name, index in self._open.items():
            value = arguments[name]  # `word_of`, with its commonest cases spared the call
            if type(value) is Tensor:
                words[index] = value.data_ptr()
            elif value is not None:
                words[index] = value if type(value) is int else word_of(value)
        if self._variant.is_shown:
            self._show_plan(tasks, team, self._fixed | arguments)
        threads.run(self._variant.code, words, team)

    @property
    def address(self) -> int:
        return self._variant.code.kernel

    def words(self, tasks: int) -> "array[int]":
        """The header and the fixed arguments, without scratch and seats."""
        words = self._words[:]
        words[_TASKS] = tasks
        return words

    def _show_plan(self, tasks: int, team: int, arguments: dict[str, Any]) -> None:
        lines = [f"{tasks} tasks on {team} threads"]
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                lines.append(f"{name} = {value.dtype} {list(value.shape)} by {value.stride()}")
            else:
                lines.append(f"{name} = {reprlib.repr(value)}")
        _show(f"plan of {self._variant.title}", "\n".join(lines))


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
        return compiler.emit_assembly(ir, target.cpu)

    def __call__(self, *parameters: P.args, **named: P.kwargs) -> Variant:
        target = current_target()
        key = (target, parameters, *named.items())
        variant = self._variants.get(key)
        if variant is None:
            listed = [*map(repr, parameters), *(f"{name}={named[name]!r}" for name in named)]
            title = f"{self._generate.__name__}({', '.join(listed)}) for {target.machine.name}"
            with compiler.lock:
                if key not in self._variants:
                    self._variants[key] = Variant(title, self.build(target, *parameters, **named))
            variant = self._variants[key]
        return variant


def kernel(generate: Callable[Concatenate[Builder, P], None]) -> Kernel[P]:
    return Kernel(generate)
