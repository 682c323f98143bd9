"""Launches on OpenMP pools, from several threads, and after fork."""

import ctypes
import os
import platform
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import skimconv as sc
from skimconv.jit import threads
from skimconv.jit.chain import Chain
from skimconv.jit.kernel import statistics
from support.cases import case
from support.kernels import check_kernel, new_kernel
from support.process import run_python
from support.tensors import channels_last

PROBLEM = case((48, 48), (3, 3), 16, 32, padding=1)  # enough work for many tasks


def test_pytorchs_pool_is_found():
    assert (threads.pool() is not None) == torch.backends.openmp.is_available()


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("tasks", [0, 1, 3, 20_000])
def test_each_task_runs_once(tasks, count, set_threads):
    set_threads(count)
    check_kernel(new_kernel(), tasks=tasks)


@pytest.mark.parametrize("arriving", [1, 3, 5])
def test_threads_that_are_missing_or_misnumbered_lose_no_task(arriving, monkeypatch, set_threads):
    """OpenMP may give a smaller team than is asked for, and a stand-in may number all alike."""
    always_two = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 2)

    def one_after_another(code, arguments, _):
        for _ in range(arriving):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.kernel)(arguments)

    number = ctypes.cast(always_two, ctypes.c_void_p).value
    pool = threads.ThreadPool("", one_after_another, number, threads.Barrier())
    monkeypatch.setattr(threads, "pool", lambda: pool)
    set_threads(5)
    check_kernel(new_kernel(), tasks=23)


@pytest.mark.parametrize("share", [None, 0.2])
@pytest.mark.parametrize(
    "problem", [PROBLEM, case((48, 48), (3, 3), 1, 1, groups=32, padding=1)], ids=str
)
def test_the_same_bits_on_every_run(problem, share, set_threads):
    set_threads(3)
    x, weight, bias = problem.randoms()
    operands, grad = (channels_last(x), weight, bias), torch.randn(problem.output_shape)
    mask = None if share is None else problem.mask(share)
    first, *others = (
        [problem.run(*operands, mask=mask), *problem.gradients(grad, *operands, mask=mask)]
        for _ in range(8)
    )
    for results in others:
        assert all(map(torch.equal, results, first))


def test_concurrent_calls_do_not_disturb_each_other():
    jobs = [(PROBLEM.integers(), PROBLEM.mask(share)) for share in (0.1, 0.4, 0.8, 1)]
    expected = [PROBLEM.check(*operands, mask=mask) for operands, mask in jobs]
    together = threading.Barrier(len(jobs))

    def is_right(job, result):
        operands, mask = job
        together.wait()
        with sc.backend("llvm"):
            return all(torch.equal(PROBLEM.run(*operands, mask=mask), result) for _ in range(10))

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(pool.map(is_right, jobs, expected))


def test_threads_that_need_the_same_kernel_build_it_once(monkeypatch):
    monkeypatch.setenv("SKIMCONV_CACHE_DIR", "")
    add, before, together = new_kernel(), statistics["built"], threading.Barrier(4)

    def work(amount):
        together.wait()
        check_kernel(add, amount)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 1, 2]))
    assert statistics["built"] - before == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_the_pool_exists_and_another_thread_compiles():
    code = """
        import itertools, os, signal, threading, torch, skimconv as sc
        from support.kernels import check_kernel, new_kernel

        def convolve():
            with sc.backend("llvm"):
                return sc.conv(x, weight).numpy()

        def keep_compiling():
            for amount in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                check_kernel(new_kernel(), amount)

        torch.set_num_threads(2)
        x, weight = torch.randn(1, 64, 64, 8).movedim(-1, 1), torch.randn(16, 8, 3, 3)
        expected, done = convolve(), threading.Event()
        os.environ["SKIMCONV_CACHE_DIR"] = ""
        compiling = threading.Thread(target=keep_compiling)
        compiling.start()
        for _ in range(4):
            if (child := os.fork()) == 0:
                signal.alarm(30)  # ends a child that hangs
                check_kernel(new_kernel(), -1)
                os._exit(int((convolve() != expected).any()))
            print(os.waitpid(child, 0)[1])
        done.set()
        compiling.join()
        assert (convolve() == expected).all()
    """
    assert run_python(code).split() == ["0"] * 4


class IntelRuntime:
    """Stands in for a runtime with only Intel's entry points, as on Windows."""

    FIRST_THREAD = 41

    def __init__(self):
        self.teams, self.waits = [], []  # of each wait, whether its arguments were right
        self._asked, self._meeting, self._own = None, None, threading.local()
        pointer, integer = ctypes.c_void_p, ctypes.c_int32
        self._microtask = ctypes.CFUNCTYPE(None, pointer, pointer, pointer)
        for name, signature, function in (
            ("global_thread_num", (integer, pointer), lambda location: self._thread()),
            ("barrier", (None, pointer, integer), self._wait),
            ("push_num_threads", (None, pointer, integer, integer), self._push),
            ("fork_call", (None, pointer, integer, pointer, pointer), self._fork),
        ):
            setattr(self, f"__kmpc_{name}", ctypes.CFUNCTYPE(*signature)(function))

    def __getitem__(self, name):
        return getattr(self, name)

    def _thread(self):
        return self.FIRST_THREAD + getattr(self._own, "number", 0)

    def _push(self, location, thread, count):
        self._asked = count if location and thread == self._thread() else None

    def _wait(self, location, thread):
        self.waits.append(bool(location) and thread == self._thread())
        self._meeting.wait(60)

    def _fork(self, location, argument_count, microtask, argument):
        count, self._asked = self._asked, None  # a request holds for one team only
        if not (location and argument_count == 1 and count):
            return
        self.teams.append(count)
        self._meeting = threading.Barrier(count)

        def member(number):
            self._own.number = number
            own = ctypes.byref(ctypes.c_int32(number))
            self._microtask(microtask)(own, own, argument)

        with ThreadPoolExecutor(count) as pool:
            list(pool.map(member, range(count)))


@pytest.fixture
def runtime(monkeypatch):
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        pytest.skip("a ctypes callback cannot take variadic arguments there")
    runtime = IntelRuntime()
    pool = threads.pool_in(runtime)
    monkeypatch.setattr(threads, "pool", lambda: pool)
    return runtime


def test_intels_entry_points_get_pytorchs_thread_count(runtime, set_threads):
    for count in 3, 2, 1:
        set_threads(count)
        runtime.teams.clear()
        PROBLEM.check(mask=PROBLEM.mask())
        assert max(runtime.teams, default=1) == count


def test_a_chain_is_one_parallel_region_of_intels_runtime(runtime, set_threads):
    add, numbers = new_kernel(), torch.zeros(7, dtype=torch.int64)
    run = Chain([[(add(amount).prepare(numbers=numbers), 7) for amount in (1, 10, 1, 10)]])
    set_threads(3)
    run(array("q"))
    assert numbers.tolist() == [22] * 7
    assert (runtime.teams, runtime.waits) == ([3], [True] * 12)


@pytest.mark.parametrize(
    ("system", "installed", "expected"),
    [
        ("darwin", [None, "libomp.dylib", "libtorch_cpu.dylib"], "libtorch_cpu.dylib"),
        ("darwin", [None, "libomp.dylib"], "no pool"),
        ("linux", [None, "libtorch_cpu.so"], None),
        ("linux", ["libtorch_cpu.so"], "libtorch_cpu.so"),
        ("win32", [None, "libiomp5md.dll"], "libiomp5md.dll"),
        ("win32", [], "no pool"),
    ],
)
def test_the_runtime_is_the_one_that_pytorch_uses(system, installed, expected):
    """None is the whole process, which may hold the runtime of another package."""

    def load(path):
        if (name := path and Path(path).name) not in installed:
            raise OSError(f"cannot load {path}")
        return [name]

    with mock.patch.multiple(
        threads,
        sys=SimpleNamespace(platform=system),
        ctypes=SimpleNamespace(CDLL=load),
        pool_in=lambda library: library,
    ):
        assert (threads.pool.__wrapped__() or ["no pool"]) == [expected]


def test_without_a_pool_kernels_run_on_the_calling_thread(monkeypatch, set_threads):
    set_threads(2)
    monkeypatch.setattr(threads, "pool", lambda: threads.pool_in(object()))
    assert threads.count() == 1
    PROBLEM.check(mask=PROBLEM.mask())
