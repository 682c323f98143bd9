"""Stands in for CUDA's graphs, streams and events on the CPU.

As on a device, nothing runs during a capture, and a replay repeats the launches on the very same
memory without any of the Python between them.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from skimconv.backends import cuda_graphs
from triton_backend.watching import around_launches

_READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}


class Device:
    def __init__(self):
        self.graphs, self.capturing, self.replays, self.is_behind = [], None, 0, False

    def new_graph(self):
        self.graphs.append(Graph(self))
        return self.graphs[-1]

    def launch(self, run, launch):
        if self.capturing is None:
            run(launch.arguments)
        else:
            self.capturing.steps.append((launch.name, lambda: run(launch.arguments)))


class Graph(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.steps, self.shared_pool = device, [], None

    @property
    def names(self):
        return [name for name, _ in self.steps]

    def pool(self):
        return self.shared_pool or self

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.device.capturing, self.shared_pool = self, pool
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.device.capturing = None

    def replay(self):
        self.device.replays += 1
        with torch.inference_mode():  # a device knows nothing of autograd
            for _, step in self.steps:
                step()

    def __torch_dispatch__(self, operator, types, positional=(), named=None):
        name, named = operator.overloadpacket.__name__, named or {}
        if name in _READING:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            self.steps.append((name, lambda: operator(*positional, **named)))
            return named.get("out", positional[0])
        result = operator(*positional, **named)
        given = {x.untyped_storage() for x in _tensors([positional, named])}
        made = [y for y in _tensors(result) if y.untyped_storage() not in given]

        def step():
            for y, new in zip(made, _tensors(operator(*positional, **named)), strict=True):
                y.copy_(new)

        with _disable_current_modes():
            for y in made:
                y.fill_(torch.nan if y.is_floating_point() else 0)
        if made and "empty" not in name:
            self.steps.append((name, step))
        return result


def _tensors(nested):
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def cpu_with_graphs():
    device = Device()
    event = SimpleNamespace(query=lambda: not device.is_behind)
    stream = mock.Mock(record_event=lambda: event)
    cuda = {
        "CUDAGraph": device.new_graph,
        "Stream": mock.Mock(),
        "stream": lambda _: contextlib.nullcontext(),
        "current_stream": lambda _: stream,
        "is_current_stream_capturing": lambda: device.capturing is not None,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(cuda_graphs, "has_graphs", return_value=True),
        around_launches(device.launch),
    ):
        yield device
