"""Runs a kernel on a device's current stream, or in Triton's interpreter."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike
from torch import Tensor

from skimconv.backends.autotune import is_capturing
from skimconv.core.cache import Cache
from skimconv.core.layout import span

T = TypeVar("T")

_PROGRAMS_PER_PROCESSOR = 8  # of a kernel that loops over its tiles

_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


class Card(NamedTuple):
    processors: int
    is_amd: bool

    @property
    def programs(self) -> int:
        """Enough to fill it."""
        return self.processors * _PROGRAMS_PER_PROCESSOR


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(1, False)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return Card(processors, bool(torch.version.hip))


def ceil_div(count: int, step: int) -> int:
    """On the host, where `triton.cdiv` takes ten times as long."""
    return -(-count // step)


def launch(kernel: Any, programs: int, device: torch.device, /, **arguments: Any) -> None:
    """The grid has one axis, since only the first takes more than 65,535 programs."""
    if programs:
        _run(kernel, programs, device, arguments | {"enable_fp_fusion": True})


def _run(kernel: Any, programs: int, device: torch.device, arguments: dict[str, Any]) -> None:
    if not isinstance(kernel, triton.JITFunction):
        _interpret(kernel, programs, arguments)
    elif device.index == torch.cuda.current_device():
        kernel[programs,](**arguments)
    else:
        with torch.cuda.device(device):  # Triton looks at the current device, not at the operands
            kernel[programs,](**arguments)


def _interpret(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    """The interpreter cannot compute in bfloat16, so it gets float32 copies."""
    copies: list[tuple[Tensor, Tensor]] = []

    def widened(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(widened, value))
        if not isinstance(value, Tensor) or value.dtype != torch.bfloat16:
            return value
        memory = value.data.as_strided((span(value.shape, value.stride()),), (1,))
        copies.append((memory, memory.float()))
        return copies[-1][1]

    arguments = {name: widened(value) for name, value in arguments.items()}
    originals = [wide.view(torch.int32).clone() for _, wide in copies]
    with _interpreter_lock, np.errstate(all="ignore"):
        kernel[programs,](**arguments)
    for (memory, wide), original in zip(copies, originals, strict=True):
        written = wide.view(torch.int32) != original
        memory[written] = wide[written].bfloat16()


def table(numbers: ArrayLike, device: torch.device) -> Tensor:
    """The copy blocks, so the table is ready for every stream."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=torch.int64, device=device)


def _wait_for_readers() -> None:
    """The allocator knows only of the stream that made a table, not of others that read it."""
    for device in {device for _, device in list(_kept) if device.type == "cuda"}:
        torch.cuda.synchronize(device)


_kept: Cache[tuple[Hashable, torch.device], Any] = Cache(1024, _wait_for_readers)
_in_graphs: dict[int, object] = {}  # a CUDA graph holds addresses, and may be replayed at any time


def kept(key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    """What holds tables on the device."""
    found: T = _kept.obtain((key, device), make)
    if is_capturing(device):
        _in_graphs[id(found)] = found
    return found
