"""From a mask to the ascending list of its active positions, whose length stays on the device.

Each program counts its part of the mask. In a second launch it adds up the parts before its own,
and lists from there.
"""

import triton
import triton.language as tl

from skimconv.backends.triton.maps import part_of, run


@triton.jit(do_not_specialize=["size"])
def count_active(
    flags: tl.tensor, counts: tl.tensor, size: tl.tensor, INDEX: tl.constexpr, RUN: tl.constexpr
) -> None:
    first, stop = part_of(tl.cdiv(tl.cast(size, INDEX), RUN), tl.program_id(0), tl.num_programs(0))
    found = tl.full((RUN,), 0, INDEX)
    for number in range(first, stop):
        index = run(number, RUN, INDEX)
        found += (tl.load(flags + index, index < size, 0) != 0).to(INDEX)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit(do_not_specialize=["size"])
def list_active(
    flags: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    counted: tl.tensor,
    size: tl.tensor,
    INDEX: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """There are at most `RUN` programs."""
    part, others = tl.program_id(0), tl.arange(0, RUN)
    done = tl.sum(tl.load(counts + others, others < part, 0))
    if tl.load(counts + part) > 0:
        first, stop = part_of(tl.cdiv(tl.cast(size, INDEX), RUN), part, tl.num_programs(0))
        for number in range(first, stop):
            index = run(number, RUN, INDEX)
            is_set = tl.load(flags + index, index < size, 0) != 0
            tl.store(listed + (done - 1 + tl.cumsum(is_set.to(tl.int32), 0)), index, is_set)
            done += tl.sum(is_set.to(tl.int32))
    if part == tl.num_programs(0) - 1:
        tl.store(counted, done)
