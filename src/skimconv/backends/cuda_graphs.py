"""Records what a call launches on a GPU, so that one launch can repeat it."""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

R = TypeVar("R")

_one_at_a_time = threading.Lock()  # as PyTorch requires
_for_users: dict[int, object] = {}  # whose graphs may be replayed at any time


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """For a `Recording`, or for a graph of the user's."""
    return has_graphs(device) and torch.cuda.is_current_stream_capturing()


def keep_alive(memory: object) -> None:
    """For as long as the graph that is being captured, which has its address."""
    (_for_users if (own := being_recorded.get()) is None else own.memory)[id(memory)] = memory


@functools.cache
def _beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """The default stream cannot be captured. Graphs from one stream share cuBLAS's workspace."""
    return torch.cuda.Stream(stream.device)


class Recording(Generic[R]):
    """Making it runs only the Python of `work`. Each replay fills the tensors of its result."""

    def __init__(
        self, work: Callable[[], R], device: torch.device, other: "Recording[R] | None"
    ) -> None:
        """It shares temporaries with the `other`, so a result lasts until either is replayed."""
        self.memory: dict[int, object] = {}
        self.follows_shares = False  # whether a route was chosen by how much was active
        self._graph = graph = torch.cuda.CUDAGraph()
        pool = None if other is None else other._graph.pool()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with _one_at_a_time, torch.cuda.stream(_beside(torch.cuda.current_stream(device))):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            token = being_recorded.set(self)
            try:
                self._result = work()
            finally:
                being_recorded.reset(token)
                graph.capture_end()

    def replay(self) -> R:
        self._graph.replay()
        return self._result


being_recorded: contextvars.ContextVar[Recording[Any] | None] = contextvars.ContextVar(
    "being_recorded", default=None
)
