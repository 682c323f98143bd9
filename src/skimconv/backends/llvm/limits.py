"""Refuses a call whose plan alone would take minutes, or tens of gigabytes."""

import math

from skimconv.geometry import Geometry, Walk

MAX_TAPS = 2**28  # each takes about 100 bytes while the tables are made
MAX_WALKS = 2**18  # each takes a third of a millisecond to prepare


def checked_walks(geometry: Geometry) -> tuple[Walk, ...]:
    if geometry.taps > MAX_TAPS:
        raise ValueError(
            f"weight has a kernel of {[axis.kernel for axis in geometry.axes]}, which is "
            f"{geometry.taps} taps, but the generated kernels take at most 2^28 in a dense "
            "weight: use a PrunedWeight"
        )
    if geometry.transposed and (phases := _phases(geometry)) > MAX_WALKS:
        raise ValueError(
            f"stride is {[axis.stride for axis in geometry.axes]} and has {phases} phases, but "
            "the generated kernels take at most 2^18 in a transposed convolution or an input's "
            'gradient: use smaller strides in turn, or sc.backend("torch")'
        )
    return geometry.walks()


def _phases(geometry: Geometry) -> int:
    """At least the number of walks. As there, later axes do not split a phase without taps."""
    count = 1
    for axis in reversed(geometry.axes):
        phases = min(axis.stride, axis.output)
        period = axis.stride // math.gcd(axis.stride, axis.dilation)
        with_taps = min(phases, period, axis.kernel)
        count = with_taps * count + phases - with_taps
    return count
