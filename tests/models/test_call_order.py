"""The order of calls on GPU streams, with stand-ins for those."""

import weakref
from unittest import mock

import pytest
import torch

import skimconv as sc
from models.networks import encoder
from skimconv.models.ordering import CallOrder

GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda():
    with mock.patch.object(torch, "cuda") as cuda:
        cuda.is_current_stream_capturing.return_value = False
        yield cuda


@pytest.fixture
def call(cuda):
    def call(order, stream):
        cuda.current_stream.return_value = stream
        order.end(order.begin([GPU]))

    return call


def test_only_another_stream_waits_for_the_last_call(call):
    order, first, second = CallOrder(), mock.Mock(device=GPU), mock.Mock(device=GPU)
    for stream in first, first, second, second:
        call(order, stream)
    first.wait_event.assert_not_called()
    second.wait_event.assert_called_once_with(first.record_event.return_value)
    order.before_freeing()
    first.wait_event.assert_called_once_with(second.record_event.return_value)


def test_a_cuda_graph_captures_no_event(cuda, call):
    order, first, second = CallOrder(), mock.Mock(device=GPU), mock.Mock(device=GPU)
    call(order, first)
    cuda.is_current_stream_capturing.return_value = True
    call(order, second)
    assert not second.method_calls


@pytest.mark.parametrize("is_in_a_graph", [False, True])
def test_a_cuda_graph_keeps_the_arena_that_a_larger_size_replaces(is_in_a_graph):
    fast, x = sc.optimize(encoder(2)), torch.randn(1, 3, 8, 8)
    capture = fast._request((x,), {}).capture
    capture.gpus = [GPU]
    with mock.patch.object(CallOrder, "begin", return_value=[] if is_in_a_graph else [mock.Mock()]):
        fast(x)
    arena = weakref.ref(capture.store._arenas[x.device])
    fast(x.repeat(1, 1, 2, 2))
    assert (arena() is not None) == is_in_a_graph
