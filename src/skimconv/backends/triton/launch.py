"""Runs a kernel on a device's current stream, or in Triton's interpreter."""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from skimconv.core.layout import span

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
