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

from skimconv.backends import cuda_graphs
from skimconv.core.cache import Cache
from skimconv.core.failure import kernel_error
from skimconv.core.layout import span

T = TypeVar("T")

_PROGRAMS_PER_PROCESSOR = 8  # of a kernel that loops over its tiles
_ANY_INT32, _ANY_INT64 = 3, 2**32 + 3

_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


class _Specialised(int):
    """An integer in a tuple that Triton gets to see."""


_ONE = _Specialised(1)


def known_if_one(number: int) -> int:
    """For a tuple, whose other integers are all run-time numbers to the compiler."""
    return _ONE if number == 1 else number


class Card(NamedTuple):
    processors: int
    is_amd: bool
    is_interpreter: bool = False

    @property
    def programs(self) -> int:
        """Enough to fill it."""
        return self.processors * _PROGRAMS_PER_PROCESSOR


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(1, False, is_interpreter=True)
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
        _enqueue(kernel, programs, arguments)
    else:
        with torch.cuda.device(device):  # Triton looks at the current device, not at the operands
            _enqueue(kernel, programs, arguments)


def _enqueue(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    """Triton compiles anew for every integer in a tuple that is 1 or a multiple of 16, whatever
    `do_not_specialize` says. So it finds its code by tuples in which none is.
    """
    shown = {
        name: _without_sizes(value) if isinstance(value, tuple) else value
        for name, value in arguments.items()
    }
    grid = programs, 1, 1
    try:
        start = kernel.warmup(grid=grid, **shown)[grid]  # compiles, builds a launcher and loads
    except Exception as error:
        raise kernel_error(f"Triton cannot build {kernel.fn.__name__}", error, "triton") from error
    start(*map(arguments.__getitem__, kernel.arg_names))


def _without_sizes(values: tuple[Any, ...]) -> tuple[Any, ...]:
    items = [
        (_ANY_INT32 if -(2**31) <= each < 2**31 else _ANY_INT64)
        if type(each) is int
        else (_without_sizes(each) if isinstance(each, tuple) else each)
        for each in values
    ]
    return tuple.__new__(type(values), items)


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


def kept(key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    """What holds tables on the device."""
    found: T = _kept.obtain((key, device), make)
    if cuda_graphs.is_capturing(device):
        cuda_graphs.keep_alive(found)
    return found
