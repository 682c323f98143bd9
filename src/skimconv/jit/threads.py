"""Runs a kernel on PyTorch's own OpenMP pool, so that two pools never fight over the cores."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
import sys
from array import array
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from skimconv.jit.compiler import Loaded


class Header(IntEnum):
    """The 64-bit words that stand before a launch's arguments."""

    TASKS = 0
    TEAM = 1
    SEATS = 2  # the address of `SEAT_WORDS` zeros for each thread, and once more for all
    THREAD_NUMBER = 3  # the address of `omp_get_thread_num`, or 0
    SCRATCH = 4
    SCRATCH_BYTES_PER_THREAD = 5


SEAT_WORDS = 8  # a cache line: how many threads have claimed the seat, and how many of its tasks

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_SEAT = bytes(8 * SEAT_WORDS)
_TEAM, _SEATS, _THREAD_NUMBER = map(int, (Header.TEAM, Header.SEATS, Header.THREAD_NUMBER))
_forked = False


def _note_fork() -> None:
    global _forked  # noqa: PLW0603
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Barrier(NamedTuple):
    """Addresses. A thread calls `wait(location, identify(location))`; GNU's takes no arguments."""

    wait: int = 0
    identify: int = 0
    location: int = 0


class ThreadPool(NamedTuple):
    name: str
    run: Callable[[Loaded, int, int], None]  # code, address of its arguments, threads
    thread_number: int  # the address of `omp_get_thread_num`, or 0
    barrier: Barrier


def _address(library: ctypes.CDLL, name: str) -> int:
    function = getattr(library, name, None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _gnu_pool(library: ctypes.CDLL) -> ThreadPool:
    """libgomp, and the libomp of macOS."""
    parallel = library["GOMP_parallel"]
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return ThreadPool(
        "OpenMP (GOMP_parallel)",
        lambda code, arguments, threads: parallel(code.kernel, arguments, threads, 0),
        _address(library, "omp_get_thread_num"),
        Barrier(_address(library, "GOMP_barrier")),
    )


class _SourceLocation(ctypes.Structure):
    _fields_ = (("flags", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


def _intel_pool(library: ctypes.CDLL) -> ThreadPool:
    """Intel's runtime, whose Windows build lacks the GNU entry point."""
    thread_number = library["__kmpc_global_thread_num"]
    ask_for_threads = library["__kmpc_push_num_threads"]
    fork = library["__kmpc_fork_call"]
    fork.argtypes = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p]  # the rest is variadic
    location = ctypes.pointer(_SourceLocation((0, 2, 0, 0), b";skimconv;kernel;0;0;;"))

    def run(code: Loaded, arguments: int, threads: int) -> None:
        ask_for_threads(location, thread_number(location), threads)
        fork(location, 1, code.microtask, ctypes.c_void_p(arguments))

    barrier = Barrier(
        _address(library, "__kmpc_barrier"),
        _address(library, "__kmpc_global_thread_num"),
        ctypes.addressof(location.contents),
    )
    number = _address(library, "omp_get_thread_num")
    return ThreadPool("OpenMP (__kmpc_fork_call)", run, number, barrier)


def _libraries() -> Iterator[str | None]:
    """Where this platform's loader finds PyTorch's runtime. Other packages bring their own."""
    home = Path(torch.__file__).parent / "lib"
    if sys.platform == "win32":
        yield "libiomp5md.dll"  # a bare name means the loaded one, wherever it came from
    elif sys.platform == "darwin":
        yield str(home / "libtorch_cpu.dylib")  # which also searches the libraries that it links
    else:
        yield None  # the whole process: a preloaded runtime takes the place of the linked one
        yield str(home / "libtorch_cpu.so")


def pool_in(library: ctypes.CDLL) -> ThreadPool | None:
    if hasattr(library, "GOMP_parallel"):
        return _gnu_pool(library)
    return _intel_pool(library) if hasattr(library, "__kmpc_fork_call") else None


@functools.cache
def pool() -> ThreadPool | None:
    """None for a PyTorch built without OpenMP."""
    for name in _libraries():
        with contextlib.suppress(OSError):
            if found := pool_in(ctypes.CDLL(name)):
                return found
    return None


_is_alone = contextvars.ContextVar("is_alone", default=False)


def count() -> int:
    """The threads that a launch may use. A forked child has lost the pool's, and would hang."""
    return 1 if _forked or _is_alone.get() or pool() is None else torch.get_num_threads()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Meanwhile the calling thread plans and launches as if it had no others."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def seat_words(team: int) -> int:
    return (team + 1) * SEAT_WORDS


def _add_seats(words: array[int], team: int) -> int:
    """Complete a launch's arguments, and say where they lie."""
    arguments, shared = len(words), pool()
    words.frombytes(_SEAT * (team + 1))
    address = words.buffer_info()[0]
    words[_TEAM], words[_SEATS] = team, address + arguments * words.itemsize
    words[_THREAD_NUMBER] = shared.thread_number if team > 1 and shared is not None else 0
    return address


def run(code: Loaded, words: array[int], team: int) -> None:
    """Call the kernel once on each of at most `team` threads, without the GIL.

    `words` are its arguments, which gain the threads' seats and serve this one launch.
    """
    address, shared = _add_seats(words, team), pool()
    if team > 1 and shared is not None:
        shared.run(code, address, team)
    else:
        _KERNEL(code.kernel)(address)
