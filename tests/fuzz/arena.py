"""Memory between guard pages that is used again, since mapping it anew takes most of a case."""

import mmap
from collections import defaultdict

import torch

from support.tensors import guarded


class Arena:
    def __init__(self):
        self._free, self._lent = defaultdict(list), []

    def copy_of(self, tensor, side):
        """As `support.tensors.guarded`, until `reclaim`."""
        strides = tensor.stride()
        count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
        size = count * tensor.itemsize
        room = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        if self._free[room]:
            memory = self._free[room].pop()
        else:  # whole pages, so both ends touch a guard
            memory = guarded(torch.empty(room, dtype=torch.uint8), side).numpy()
        self._lent.append(memory)
        memory.fill(0xFF)  # NaN in every floating-point type
        offset = 0 if side == "start" else room - size
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=offset)
        return flat.as_strided(tensor.shape, strides).copy_(tensor).detach()

    def reclaim(self):
        while self._lent:
            memory = self._lent.pop()
            self._free[len(memory)].append(memory)


ARENA = Arena()
