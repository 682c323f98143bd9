import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import skimconv as sc
from models.networks import Lambda, UNet, assert_same, encoder, patches, ready

_local = threading.local()


@torch.library.custom_op("skimconv_tests::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    getattr(_local, "wait", lambda: None)()
    return x.clone()


pause.register_fake(torch.empty_like)


def paused(wait, function, *inputs, **named):
    _local.wait = wait
    return function(*inputs, **named)


def with_a_pause():
    halves = encoder(), torch.nn.Conv2d(16, 4, 1)
    return ready(Lambda(lambda x, net, head: head(pause(y := net(x)) + y), *halves))


@pytest.mark.parametrize("mask", [None, patches(24, 40)], ids=["optimize", "Masked"])
def test_calls_overlap_on_shared_weights_and_memory_of_their_own(mask):
    model, inputs = with_a_pause(), torch.rand(3, 1, 3, 24, 40)
    fast, named = (sc.optimize(model), {}) if mask is None else (sc.Masked(model), {"mask": mask})
    fast(inputs[0], **named)
    barrier = threading.Barrier(3, timeout=30)
    with ThreadPoolExecutor(3) as pool:
        results = [*pool.map(lambda x: paused(barrier.wait, fast, x, **named), inputs)]
    assert_same(torch.cat(results), model(inputs[:, 0]) * named.get("mask", 1))
    (capture,) = fast._captures
    programs = capture.programs.values()
    weights = {tuple(conv.weights for _, conv in each.graph.convolutions()) for each in programs}
    assert (len({each.context.store for each in programs}), len(weights)) == (3, 1)


def test_callers_that_take_turns_need_one_arena():
    fast, x = sc.optimize(encoder()), torch.rand(1, 3, 24, 40)
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fast, x).result()
    assert [len(each.programs) for each in fast._captures] == [1]


def test_new_weights_wait_for_a_running_call():
    model, other, x = with_a_pause(), with_a_pause(), torch.rand(1, 3, 24, 40)
    fast, entered, leave = sc.optimize(model), threading.Event(), threading.Event()
    fast(x)
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(paused, lambda: (entered.set(), leave.wait(30)), fast, x)
        assert entered.wait(30)
        loading = pool.submit(fast.load_state_dict, other.state_dict())
        assert not futures.wait([loading], 0.2).done
        leave.set()
    assert_same(call.result(), model(x))
    assert_same(fast(x), other(x))


@pytest.mark.parametrize("wrap", [sc.optimize, sc.Masked])
def test_many_sizes_and_masks_at_once_from_the_very_first_call(wrap):
    model = ready(UNet())
    fast, sizes = wrap(model), [(16 + 4 * n, 48 - 4 * n) for n in range(4)] * 12
    calls = [(torch.rand(1, 3, *size), patches(*size)) for size in sizes]

    def call(x, mask):
        return fast(x) * mask if wrap is sc.optimize else fast(x, mask=mask)

    with ThreadPoolExecutor(5) as pool:
        results = [*pool.map(call, *zip(*calls, strict=True))]
    for found, (x, mask) in zip(results, calls, strict=True):
        assert_same(found, model(x) * mask)
