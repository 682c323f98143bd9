"""A sum over so many taps that a panel of weights would not stay in L2, as several launches.

Every tile would fetch such a panel from afar, and each thread would pack its own copy of it. A pass
takes some of the taps instead, and has the result so far as its residual.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.machine import Machine
from skimconv.core.problem import Conv, ConvInputs
from skimconv.geometry import Leg, Phase

_WHOLE_SHARE, _PASS_SHARE = 3, 0.8  # of L2: the largest panel that stays whole, and a pass's


class Pass(NamedTuple):
    phase: Phase
    is_first: bool
    activation: Activation
    has_residual: bool

    def operands(self, inputs: ConvInputs, out: Tensor) -> ConvInputs:
        return inputs if self.is_first else inputs._replace(bias=None, residual=out)


def pass_count(conv: Conv, panel_bytes: int, machine: Machine) -> int:
    """If it has enough taps. Sums of 16-bit floats stay whole, or they would be rounded."""
    is_cut = panel_bytes > _WHOLE_SHARE * machine.l2_bytes and conv.x.dtype.itemsize > 2
    return ceil_div(panel_bytes, int(_PASS_SHARE * machine.l2_bytes)) if is_cut else 1


def passes(conv: Conv, phase: Phase, panel_bytes: int, machine: Machine, axes: int) -> list[Pass]:
    """Only the first `axes` are cut."""
    wanted, pieces = min(pass_count(conv, panel_bytes, machine), max(phase.taps, 1)), []
    for number, leg in enumerate(phase.legs):
        pieces.append([*_cut(leg, wanted)] if number < axes and wanted > 1 else [leg])
        wanted = ceil_div(wanted, len(pieces[-1]))
    parts = [phase._replace(legs=legs) for legs in itertools.product(*pieces)]
    return [
        Pass(
            part,
            n == 0,
            IDENTITY if n < len(parts) - 1 else conv.activation,
            conv.has_residual or n > 0,
        )
        for n, part in enumerate(parts)
    ]


def _cut(leg: Leg, pieces: int) -> Iterator[Leg]:
    length = ceil_div(len(leg.taps), pieces)
    for first in range(0, len(leg.taps), length):
        yield leg._replace(
            taps=leg.taps[first : first + length], origin=leg.origin + first * leg.reach
        )
