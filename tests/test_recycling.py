"""A result's memory serves a later one, but never while anything still refers to it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import dlpack
from torch.utils.data import DataLoader

import skimconv as sc
from skimconv.core import memory

SHAPE = 1, 4, 256, 256
BYTES = 4 * 4 * 256 * 256
WEIGHT = torch.eye(4).view(4, 4, 1, 1)

pytestmark = pytest.mark.usefixtures("llvm")


@pytest.fixture(autouse=True)
def recycler(monkeypatch):
    monkeypatch.setattr(memory, "recycler", own := memory.Recycler(8 * BYTES))
    return own


def result(value, **options):
    return sc.conv(torch.full(SHAPE, float(value)), WEIGHT, **options)


def blank():
    """It holds what its memory last held."""
    return memory.empty(WEIGHT, SHAPE, False)


def test_a_dropped_result_serves_the_next(recycler):
    address = result(1).data_ptr()
    assert recycler.kept_bytes == BYTES
    assert (y := blank()).data_ptr() == address
    assert (y == 1).all()


def floats_in(storage):
    return torch.empty(0).set_(storage)


def saved_for_backward(y):
    scale = torch.ones(SHAPE, requires_grad=True)
    return scale, (scale * y).sum()


# How to hold a result without its tensor, and how to read it then.
HOLDS = {
    "view": (lambda y: y[0, 1:], torch.clone),
    "detached": (lambda y: y.detach(), torch.clone),
    "other dtype": (lambda y: y.view(torch.int32), lambda held: held.view(torch.float32)),
    "numpy": (lambda y: y.numpy()[0], torch.from_numpy),
    "capsule": (dlpack.to_dlpack, dlpack.from_dlpack),
    "dlpack": (torch.from_dlpack, torch.clone),
    "storage": (lambda y: y.untyped_storage(), floats_in),
    "slice of the storage": (lambda y: y.untyped_storage()[64:128], floats_in),
    "lazy clone": (torch._lazy_clone, torch.clone),
    "shared": (lambda y: y.share_memory_(), torch.clone),
    "grown": (lambda y: y.resize_(2 * y.numel()), lambda held: held[: BYTES // 4]),
    "saved": (saved_for_backward, lambda held: torch.autograd.grad(held[1], held[0])[0]),
}


@pytest.mark.parametrize("name", HOLDS)
def test_a_held_result_is_never_overwritten(name):
    hold, read = HOLDS[name]
    result(0)
    held = hold(result(1))
    later = [result(2), result(3)]
    assert (read(held) == 1).all()
    assert [each.unique().item() for each in later] == [2, 3]


CHANGES = {
    "emptied": lambda y: y.untyped_storage().resize_(0),
    "grown": lambda y: y.resize_(2 * y.numel()),
    "shared": lambda y: y.share_memory_(),
    "frozen": lambda y: y.numpy(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_memory_is_not_passed_on(name, recycler):
    CHANGES[name](result(1))
    storage = result(2).untyped_storage()
    assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (BYTES, True, False)
    assert recycler.kept_bytes == BYTES


def test_a_recycled_result_is_zero_outside_its_mask():
    mask = torch.rand(SHAPE[2:]) < 0.1
    result(1)
    assert torch.equal(result(2, mask=mask), (2.0 * mask).expand(SHAPE))


def test_nothing_of_the_earlier_tensor_is_inherited():
    with torch.inference_mode():
        address = result(1).data_ptr()
    weight = WEIGHT.clone().requires_grad_()
    y = sc.conv(torch.ones(SHAPE), weight)
    assert (y.data_ptr(), y.is_inference(), y._is_view()) == (address, False, False)
    y.relu_().sum().backward()
    assert (weight.grad == 256 * 256).all()
    del y
    with torch.inference_mode():
        y = result(2)
    assert (y.data_ptr(), y.is_inference()) == (address, True)


def test_compiled_calls_keep_their_results():
    twice = torch.compile(lambda x: sc.conv(sc.conv(x, WEIGHT), WEIGHT), backend="aot_eager")
    results = [twice(torch.full(SHAPE, float(value))) for value in range(3)]
    assert [each.unique().item() for each in results] == [0, 1, 2]


def test_threads_never_share_a_result():
    start = threading.Barrier(4)

    def count_mistakes(value):
        start.wait()
        return sum(bool((blank().fill_(value) != value).any()) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_mistakes, range(4))) == [0] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_results_that_a_forked_worker_has_sent_stay_as_they_are():
    result(9)
    options = {"collate_fn": result, "num_workers": 1, "multiprocessing_context": "fork"}
    received = list(DataLoader(range(6), batch_size=None, timeout=60, **options))
    assert [each.unique().item() for each in received] == list(range(6))
    assert (blank() == 9).all()


def test_a_lock_that_a_fork_left_held_stops_only_the_recycling(recycler):
    with recycler._lock:
        assert (result(1) == 1).all()
    assert recycler.kept_bytes == 0


def test_no_more_than_the_allowance_is_kept_and_a_new_size_frees_it(recycler):
    held = [blank() for _ in range(10)]
    assert recycler.kept_bytes == 8 * BYTES
    del held
    memory.empty(WEIGHT, (2, *SHAPE[1:]), False)
    assert recycler.kept_bytes == 2 * BYTES


def test_the_allowance_comes_from_the_environment(monkeypatch):
    for given, expected in ("0", 0), ("3", 3 << 20):
        monkeypatch.setenv("SKIMCONV_KEEP_MB", given)
        assert memory._allowance() == expected
    monkeypatch.setenv("SKIMCONV_KEEP_MB", "1G")
    with pytest.raises(ValueError, match="SKIMCONV_KEEP_MB is '1G'"):
        memory._allowance()
