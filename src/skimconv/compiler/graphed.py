"""A program's warm calls on a GPU as one CUDA graph, since launching takes longer than its kernels.

A graph holds addresses, so the operands are copied into tensors that stay, and the caller copies
the results out. Its routes are fixed too, so there is one for each level of activity.
"""

import bisect
import functools
import math
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from skimconv.backends import cuda_graphs
from skimconv.backends.autotune import LatestCount
from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.recordable import is_recordable
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.region import Region

_LEVELS = 0.05, 0.2, 0.5, 0.85  # of the share that was active in the previous call
_KEPT_RECORDINGS, _KEPT_REHEARSALS = 8, 64
_KEPT_PROGRAMS, _IDLE_CALLS = 8, 100
_COPIED_BYTES_PER_LAUNCH = 10e6  # which take the device under half as long as it takes the host


class Results(NamedTuple):
    """They last until the program's next call."""

    tensors: list[Tensor]
    regions: Sequence[Region | None] = ()  # of which the first tells the level
    notes: Any = None


def device_for_graphs(graph: Graph, copied: Sequence[Value], launches: int) -> torch.device | None:
    """None unless all can be recorded, and fewer launches repay copying these values."""
    devices = {x.device for x in (*graph.inputs, *(n.output for n in graph.nodes))} - {None}
    device = devices.pop() if len(devices) == 1 else None
    if device is None or not cuda_graphs.has_graphs(device):
        return None
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in copied if x.dtype)
    repays = size < (launches - 1) * _COPIED_BYTES_PER_LAUNCH
    is_wanted = os.environ.get("SKIMCONV_CUDA_GRAPHS") != "0"
    return device if is_wanted and repays and all(map(is_recordable, graph.nodes)) else None


class Graphed:
    """For one program, while its buffers stay where they are."""

    def __init__(self, device: torch.device, pool: cuda_graphs.Pool) -> None:
        self._device, self._pool = device, pool
        self._operands: dict[int, Tensor] = {}
        self._recordings: Cache[Hashable, cuda_graphs.Recording[Results]] = Cache(_KEPT_RECORDINGS)
        self._count: tuple[LatestCount, int] | None = None  # and what it is out of
        # By setting, since its latest replay: the end of each thread's first call. A thread has
        # handles of its own for cuDNN and cuBLAS, which cannot be made during a recording.
        self._rehearsed: Cache[Hashable, dict[int, torch.cuda.Event]] = Cache(_KEPT_REHEARSALS)
        self._has_failed = False

    @property
    def is_usable(self) -> bool:
        """For the present call."""
        is_watched = cuda_graphs.is_capturing(self._device) or private.dispatch_modes()
        return not (self._has_failed or is_watched)

    def run(
        self,
        work: Callable[[list[Any]], Results],
        operands: Sequence[Tensor | None],
        setting: Hashable = None,
    ) -> Results:
        """`work(operands)`, which must launch the same whenever `setting` is the same."""
        copies = [x if x is None else self._copy(number, x) for number, x in enumerate(operands)]
        setting = setting, _switches(), *(x is None for x in operands)
        call = functools.partial(_with_lists, work, copies)
        if (recording := self._recording(setting, call)) is not None:
            results = recording.replay()
            self._rehearsed.pop(setting, None)
        else:
            results = call()
        self._note_share(results.regions)
        if recording is None:
            ends, stream = self._rehearsed.obtain(setting, dict), torch.cuda.current_stream
            if (thread := threading.get_ident()) not in ends:
                ends[thread] = stream(self._device).record_event()
        return results

    def _copy(self, number: int, x: Tensor) -> Tensor:
        if number not in self._operands:
            with torch.inference_mode(False):
                self._operands[number] = torch.empty_like(x)
        return self._operands[number].copy_(x)

    def _recording(
        self, setting: Hashable, call: Callable[[], Results]
    ) -> cuda_graphs.Recording[Results] | None:
        share = 0.0 if self._count is None else self._count[0].read() / self._count[1]
        level, known = bisect.bisect(_LEVELS, share), self._recordings
        if found := known.get((setting, None)) or known.get((setting, level)):
            return found
        # A rehearsal has compiled and timed everything, and tells each layer its own share.
        rehearsal = self._rehearsed.get(setting, {}).get(threading.get_ident())
        if rehearsal is None or not rehearsal.query():
            return None
        try:
            # Its tensors outlive the call. Leaving inference mode would turn gradients on.
            with torch.inference_mode(False), torch.no_grad():
                made = cuda_graphs.Recording(call, self._device, self._pool)
        except RuntimeError as error:  # nothing has run, so the call can still be made
            self._has_failed = True
            message = f"the model is launched layer by layer, since it makes no CUDA graph: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None
        return known.put((setting, level if made.follows_shares else None), made)

    def _note_share(self, regions: Sequence[Region | None]) -> None:
        if (region := next(filter(None, regions), None)) is not None:
            count = self._count[0] if self._count else LatestCount(0, region.counted())
            count.request(region.counted())
            self._count = count, region.flags.numel()


class Owner(Protocol):
    graphed: Graphed | None  # which it drops when its buffers move

    @property
    def device_for_graphs(self) -> torch.device | None: ...


class Graphs:
    """Those of one wrapper, whose calls take turns. Only a few programs get any."""

    def __init__(self, before_freeing: Callable[[], None]) -> None:
        self._before_freeing, self._calls = before_freeing, 0
        self._pools: dict[torch.device, cuda_graphs.Pool] = defaultdict(cuda_graphs.Pool)
        self._last_uses: WeakKeyDictionary[Owner, int] = WeakKeyDictionary()

    def of(self, program: Owner) -> Graphed | None:
        """If the present call can use them. Sizes in use keep theirs, or none would last."""
        if (device := program.device_for_graphs) is None:
            return None
        uses, self._calls = self._last_uses, self._calls + 1
        if program not in uses and len(uses) >= _KEPT_PROGRAMS:
            idlest = min(uses, key=uses.__getitem__)
            if self._calls - uses[idlest] < _IDLE_CALLS:
                return None
            self._before_freeing()
            idlest.graphed = None
            del uses[idlest]
        uses[program] = self._calls
        graphed = program.graphed = program.graphed or Graphed(device, self._pools[device])
        return graphed if graphed.is_usable else None


def _with_lists(work: Callable[[list[Any]], Results], operands: list[Any]) -> Results:
    """A region keeps its list, which no replay would renew if it were made after the recording."""
    results = work(operands)
    for region in filter(None, results.regions):
        region.listed()
    return results


def _switches() -> Hashable:
    """PyTorch's, which choose kernels and their precision."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        (private.convolutions_may_use_tf32(), private.gpu_products_may_use_tf32()),
        (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.enabled),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )
