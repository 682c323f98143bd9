"""The order of calls on GPU streams, with stand-ins for those."""

from unittest import mock

import pytest
import torch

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
