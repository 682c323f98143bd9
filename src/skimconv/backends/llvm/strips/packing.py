"""The words of a pruned weight that are not 0, in the order of the kernel's loops."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.strips.kernel import OFFSET_UNIT
from skimconv.core.problem import ConvInputs
from skimconv.core.strips import WORD, as_words
from skimconv.geometry.pooling import Integers
from skimconv.operands.pruned import PrunedWeight


def _entries(inputs: ConvInputs) -> tuple[Integers, Integers]:
    """Their row-major places in `as_words`, and their bits."""
    weight, pattern = inputs.weight, inputs.pattern
    if pattern is not None and weight.itemsize == WORD:
        places, bits = pattern.positions.numpy(), weight.view(torch.int32).numpy()
        order = np.argsort(places) if (places[1:] < places[:-1]).any() else slice(None)
        return places[order], bits[order]
    dense = weight if pattern is None else PrunedWeight(pattern, weight).to_dense()
    places = np.flatnonzero(words := as_words(dense).numpy())
    return places, words.take(places)


class Packing(NamedTuple):
    """All that the tables depend on, beside the weight."""

    dtype: torch.dtype  # of the input
    outputs: int  # to a whole word
    group_outputs: int
    inputs: int  # words
    group_inputs: int
    block: int  # words
    word_bytes: int  # of a patch
    tap_bytes: tuple[int, ...]

    def tables(self, inputs: ConvInputs) -> tuple[Tensor, Tensor, Tensor]:
        """The kernel's `weights`, `offsets` and `starts`."""
        (places, bits), row = _entries(inputs), self.group_inputs * len(self.tap_bytes)
        counts = np.diff(np.searchsorted(places, np.arange(self.outputs + 1) * row))
        outputs = np.repeat(np.arange(self.outputs), counts)
        places = places - outputs * row
        if self.group_inputs < self.inputs:
            places += outputs // self.group_outputs * row
        # By a table, since dividing each entry would take several times as long.
        blocks, words = np.divmod(np.arange(self.inputs), self.block)
        offsets = np.add.outer(words * self.word_bytes, self.tap_bytes) // OFFSET_UNIT
        count = int(blocks[-1]) + 1
        own = blocks.astype(np.min_scalar_type(count)).repeat(len(self.tap_bytes)).take(places)
        order = np.argsort(own, kind="stable")
        visits = np.bincount(
            own.astype(np.int64) * self.outputs + outputs, minlength=count * self.outputs
        )
        found = (
            bits.take(order),
            offsets.astype(np.uint16).take(places).take(order).view(np.int16),
            np.append(0, visits.cumsum()).astype(np.int32),
        )
        return torch.from_numpy(found[0]), torch.from_numpy(found[1]), torch.from_numpy(found[2])
