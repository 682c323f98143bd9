"""Records what a call launches on a GPU, so that one launch can repeat it."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from skimconv.core import private
from skimconv.core.collector import without_collections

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
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)


class Pool:
    """Memory for recordings that take turns. A result in it lasts until any of them is replayed."""

    # It keeps the pool in use. PyTorch reuses no other's memory until its cache is emptied.
    _latest: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def capturing(self, device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, it neither waits for the device nor empties that cache."""
        graph, shared = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        # The collector might destroy another graph meanwhile, which would spoil this one.
        with _one_at_a_time, without_collections(), torch.cuda.stream(_side_stream(device)):
            private.forget_cublas_workspaces()  # so that it has its own, which no other frees
            graph.capture_begin(shared, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                private.forget_cublas_workspaces()
                graph.capture_end()
        self._latest = graph


class Recording(Generic[R]):
    """Making it runs only the Python of `work`. Each replay fills the tensors of its result."""

    def __init__(self, work: Callable[[], R], device: torch.device, pool: Pool) -> None:
        self.memory: dict[int, object] = {}
        self.follows_shares = False  # whether a route was chosen by how much was active
        token = being_recorded.set(self)
        try:
            with pool.capturing(device) as self._graph:
                self._result = work()
        except RuntimeError:
            # In older PyTorch, only a capture that ends well lets random numbers be drawn again.
            with contextlib.suppress(RuntimeError), Pool().capturing(device):
                torch.zeros(1, device=device)
            raise
        finally:
            being_recorded.reset(token)

    def replay(self) -> R:
        self._graph.replay()
        return self._result


being_recorded: contextvars.ContextVar[Recording[Any] | None] = contextvars.ContextVar(
    "being_recorded", default=None
)
