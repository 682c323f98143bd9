"""A program's warm calls on a GPU as one CUDA graph, since launching takes longer than its kernels.

A graph holds addresses, so the operands are copied into tensors that stay, and the caller copies
the results out. Its routes are fixed too, so there is one for each level of activity.
"""

import bisect
import functools
import math
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends import cuda_graphs
from skimconv.backends.autotune import LatestCount
from skimconv.compiler.graph import Graph, Node, Value
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.operations import Operator
from skimconv.core.region import Region

_LEVELS = 0.05, 0.2, 0.5, 0.85  # of the share that was active in the previous call
_KEPT_RECORDINGS = 8
_COPIED_BYTES_PER_LAUNCH = 10e6  # which take the device under half as long as it takes the host
_MAY_WAIT = "linalg", "cholesky", "inverse", "svd", "histc", "ctc_loss"  # to check their results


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
    return device if is_wanted and repays and all(map(_never_waits, graph.nodes)) else None


def _never_waits(node: Node) -> bool:
    if not isinstance(call := node.operation, Operator):
        return True
    on_host = (x for x in node.inputs if x.shape and x.device != node.output.device)
    is_by_mask = any(x.dtype in (torch.bool, torch.uint8) for x in node.inputs[1:])
    return (
        (call.name == "getitem" or call.name.startswith(("aten.", "skimconv.")))
        and not (call.is_random or any(part in call.name for part in _MAY_WAIT))
        and not (is_by_mask and call.name.startswith("aten.index"))
        and not any(x.is_on_cpu for x in on_host)
    )


class Graphed:
    """For one program, while its buffers stay where they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._operands: dict[int, Tensor] = {}
        self._recordings: Cache[Hashable, cuda_graphs.Recording[Results]] = Cache(_KEPT_RECORDINGS)
        self._count: tuple[LatestCount, int] | None = None  # and what it is out of
        # The settings of the calls since the latest replay, and when the first of them has ended.
        self._rehearsed: tuple[Hashable, torch.cuda.Event] | None = None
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
        setting = setting, _precision(), *(x is None for x in operands)
        call = functools.partial(_with_lists, work, copies)
        if (recording := self._recording(setting, call)) is not None:
            results, self._rehearsed = recording.replay(), None
        else:
            results = call()
        self._note_share(results.regions)
        if recording is None and (self._rehearsed is None or self._rehearsed[0] != setting):
            self._rehearsed = setting, torch.cuda.current_stream(self._device).record_event()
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
        if self._rehearsed is None or self._rehearsed[0] != setting:
            return None
        if not self._rehearsed[1].query():
            return None
        try:
            # Its tensors outlive the call. Leaving inference mode would turn gradients on.
            with torch.inference_mode(False), torch.no_grad():
                made = cuda_graphs.Recording(call, self._device, next(iter(known.values()), None))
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


def _with_lists(work: Callable[[list[Any]], Results], operands: list[Any]) -> Results:
    """A region keeps its list, which no replay would renew if it were made after the recording."""
    results = work(operands)
    for region in filter(None, results.regions):
        region.listed()
    return results


def _precision() -> Hashable:
    products = getattr(torch.backends.cuda.matmul, "fp32_precision", None)  # from PyTorch 2.9 on
    return (
        private.convolutions_may_use_tf32(),
        products or torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
    )
