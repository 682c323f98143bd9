"""Weight panels: the order in which a register tile reads weights.

A panel holds `width` neighbouring output channels of one group as [tap][input channel][width],
with zeros beyond the group's last channel. Tasks pack the panels that they need on every call, so
a changed weight is always seen and no whole copy is ever made.
"""

import itertools
from array import array
from collections.abc import Sequence

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.types import I64, Type
from skimconv.backends.llvm.jit.values import Value, ceil_div, minimum, vector_of, where
from skimconv.geometry import Walk

_CHANNEL_BLOCK = 16  # a block's taps come from the same few cache lines in either weight layout


def describe_weight(
    walk: Walk, shape: Sequence[int], strides: Sequence[int], groups: int, transposed: bool
) -> dict[str, object]:
    """The arguments of `Panels`. A `transposed` weight has its input channels first."""
    offsets = (
        [tap * stride for tap in leg.taps]
        for leg, stride in zip(walk.legs, strides[2:], strict=True)
    )
    first, second = (shape[0] // groups, strides[0]), (shape[1], strides[1])
    (outputs, output_stride), (inputs, input_stride) = (
        (second, first) if transposed else (first, second)
    )
    return {
        "tap_offsets": array("q", map(sum, itertools.product(*offsets))),
        "inputs": inputs,
        "outputs": outputs,
        "weight_group_stride": shape[0] // groups * strides[0],
        "weight_input_stride": input_stride,
        "weight_output_stride": output_stride,
    }


class Panels:
    """A weight seen as panels, numbered group by group. `inputs` and `outputs` count one group."""

    def __init__(self, b: Builder, DTYPE: Type, VECTORS: int, taps: Value) -> None:
        self._b, self._taps, self._vectors = b, taps, VECTORS
        self._lanes = b.lanes(DTYPE)
        self.width = VECTORS * self._lanes
        self._weight, self._tap_offsets = b.pointer("weight", DTYPE), b.pointer("tap_offsets", I64)
        self.inputs, self.outputs = b.integers("inputs outputs")
        self._group_stride, self._input_stride, self._output_stride = b.integers(
            "weight_group_stride weight_input_stride weight_output_stride"
        )
        self._per_group = ceil_div(self.outputs, self.width)
        self.tap_size = self.inputs * self.width
        self.size = taps * self.tap_size

    def locate(self, panel: Value) -> tuple[Value, Value, Value]:
        """Its group, its first output channel within the group, and how many it has."""
        first = panel % self._per_group * self.width
        return panel // self._per_group, first, minimum(self.outputs - first, self.width)

    def pack(self, panel: Value, packed: Pointer) -> None:
        b, lanes = self._b, self._lanes
        group, first, count = self.locate(panel)
        weight = self._weight + group * self._group_stride + first * self._output_stride
        with b.span(0, self.width, lanes) as column:
            # Lanes beyond the last channel read that channel again, and are cleared.
            starts = [
                minimum(column + lane, count - 1) * self._output_stride for lane in range(lanes)
            ]
            exists = b.constant(I64, range(lanes)) + column < count
            with (
                b.blocks(0, self.inputs, _CHANNEL_BLOCK) as (block, length),
                b.loop(self._taps) as tap,
            ):
                source = weight + self._tap_offsets[tap]
                target = packed + tap * self.tap_size + column
                with b.span(block, block + length) as channel:
                    place = source + channel * self._input_stride
                    values = vector_of([place[start] for start in starts])
                    target.store(channel * self.width, where(exists, values, 0.0))
