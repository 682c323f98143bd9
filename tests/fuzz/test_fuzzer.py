"""A slice of the fuzzer, and proof that it reports a wrong result and a crash."""

import signal
import sys

from fuzz.supervisor import supervise

BROKEN_WORKER = """
import ctypes, sys, torch
from fuzz import worker
from skimconv.backends.llvm.plan import KernelPlan
from support.cases import case

def broken(draw):
    def spoiled(*arguments):
        out = right(*arguments)
        if draw.number == 1:
            out[0, -1, -1] += 1
        if draw.number == 2:
            for step in -1, out.nbytes:
                beyond = (ctypes.c_uint8 * 1).from_address(out.data_ptr() + step)
                torch.frombuffer(beyond, dtype=torch.uint8).item()
        return out

    KernelPlan.run = spoiled
    case((9,), (3,)).check()

right, worker.KINDS = KernelPlan.run, {broken: 1}
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
worker.main()
"""
FORGETFUL_WORKER = """
from fuzz import worker
from skimconv.backends.torch.dense import Dense

Dense._needed_by = lambda plan, region: region.flags.new_ones(())
worker.main()
"""


def test_a_slice():
    report = supervise(range(200))
    assert report.failed == []
    assert report.kinds.total() == 200
    assert {"direct", "winograd", "depthwise", "pruned", "pool", "sparse_conv"} < set(
        report.kernels
    )


def test_a_slice_of_models():
    report = supervise(range(40), subject="models")
    assert report.failed == []
    assert report.kinds["graph"] >= 25 > report.kinds["layer"] >= 3
    assert {"direct", "winograd", "mark_full_squares", "elementwise", "grow"} < set(report.kernels)


def test_a_slice_of_files():
    report = supervise(range(100), subject="files")
    assert report.failed == []
    for kind in "operator", "forged":
        assert all(report.kinds[f"{kind} {each}"] for each in ("agreed", "refused by a call"))


def test_stale_memory_in_a_model_is_reported(capsys):
    worker = [sys.executable, "-c", FORGETFUL_WORKER]
    assert supervise(range(26), worker=worker, subject="models").failed
    assert capsys.readouterr().out.endswith(" --subject models\n")


def test_a_wrong_element_and_a_read_beyond_a_tensor_are_reported_with_their_cases(capsys):
    report = supervise(range(4), "llvm", worker=[sys.executable, "-c", BROKEN_WORKER])
    assert (report.failed, report.kinds.total()) == ([1, 2], 2)
    printed = capsys.readouterr().out
    assert "Mismatched elements: 1 /" in printed
    faults = [0xC0000005] if sys.platform == "win32" else [-signal.SIGSEGV, -signal.SIGBUS]
    assert any(f"status {each}" in printed for each in faults)
    assert printed.endswith("-m fuzz --backend llvm --case 2\n")
