"""Dense, masked and transposed convolution of any rank as implicit matrix products.

    out[row, k] = bias[k] + sum over (tap, c) of x[row + tap, c] * weight[k, tap, c]

Taps and channels form one axis, the *depth*, so that three channels fill the matrix units as well
as thirty-two. Rows are all positions of a phase, or a list whose length only the device knows.
Weights are contiguous [K, depth]. Nothing is added to memory, so results are repeatable.
"""

import triton
import triton.language as tl

from skimconv.backends.triton.epilogue import Epilogue, biased, finish
from skimconv.backends.triton.maps import (
    Map,
    PhaseArgument,
    as_channels,
    as_positions,
    listed_rows,
    load_taps,
    offsets,
    part_of,
    row_count,
    run,
    unravel,
    upright,
    whole_vectors,
    zero_sums,
)
from skimconv.backends.triton.products import multiply_add


@triton.jit(do_not_specialize=["total", "groups", "inputs", "outputs", "depth"])
def direct(
    x: Map,
    weight: tl.tensor,
    out: Map,
    epilogue: Epilogue,
    phase: PhaseArgument,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`inputs` and `outputs` are of one group, and `VECTOR` divides the inputs.

    Programs take tiles in turn, so that the grid need not know how many rows there are.
    """
    inputs, depth = whole_vectors(inputs, VECTOR), whole_vectors(depth, VECTOR)
    outputs = whole_vectors(outputs, out.VECTOR)
    count, panels = row_count(counted, total, INDEX), tl.cdiv(outputs, OUTPUTS)
    tiles = tl.cdiv(count, ROWS) * groups * panels
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        index, group = run(tile // (groups * panels), ROWS, INDEX), tile // panels % groups
        rows, output = listed_rows(listed, index, count), run(tile % panels, OUTPUTS, INDEX)
        is_output, k = output < outputs, tl.cast(group, INDEX) * outputs + output
        place = unravel(as_positions(rows, x.PLANAR), phase.rows)
        sums = zero_sums(x.start, ROWS, OUTPUTS)
        for step in range(tl.cdiv(depth, STEP)):
            column = run(step, STEP, INDEX)
            across = as_channels(column, x.PLANAR)
            channel = tl.cast(group, INDEX) * inputs + across % inputs
            patch = load_taps(x, phase, place, across // inputs, channel, across < depth)
            is_weight = (column < depth)[:, None] & is_output[None, :]
            panel = tl.load(weight + k[None, :] * depth + column[:, None], is_weight, 0)
            sums = multiply_add(upright(patch, x.PLANAR), panel, sums, PRECISION)

        sums = upright(biased(sums, epilogue.bias, k[None, :], is_output[None, :]), out.PLANAR)
        target = unravel(as_positions(rows, out.PLANAR), phase.rows)
        valid = as_positions(index < count, out.PLANAR) & as_channels(is_output, out.PLANAR)
        finish(sums, epilogue, out.start, offsets(out, target, as_channels(k, out.PLANAR)), valid)


@triton.jit(do_not_specialize=["total", "groups", "inputs", "outputs", "depth", "parts"])
def weight_gradient(
    x: Map,
    grad: Map,
    partial: tl.tensor,
    phase: PhaseArgument,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    parts: tl.tensor,
    INDEX: tl.constexpr,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """partial[part, k, (tap, c)] = sum over the part's rows of grad[row, k] * x[row + tap, c]."""
    inputs, depth = whole_vectors(inputs, x.VECTOR), whole_vectors(depth, x.VECTOR)
    outputs = whole_vectors(outputs, grad.VECTOR)
    sizes = groups, tl.cdiv(outputs, OUTPUTS), tl.cdiv(depth, COLUMNS)
    part, group, panel, strip = unravel(tl.cast(tl.program_id(0), INDEX), sizes)
    column, output = run(strip, COLUMNS, INDEX), run(panel, OUTPUTS, INDEX)
    across, k = as_channels(column, x.PLANAR), as_channels(group * outputs + output, grad.PLANAR)
    tap, channel = across // inputs, group * inputs + across % inputs
    count = row_count(counted, total, INDEX)
    first, stop = part_of(tl.cdiv(count, STEP), part, parts)
    sums = zero_sums(x.start, COLUMNS, OUTPUTS)
    for step in range(first, stop):
        index = run(step, STEP, INDEX)
        rows = listed_rows(listed, index, count)
        place = unravel(as_positions(rows, x.PLANAR), phase.rows)
        is_read = as_positions(index < count, x.PLANAR) & (across < depth)
        patch = upright(load_taps(x, phase, place, tap, channel, is_read), not x.PLANAR)
        at = offsets(grad, unravel(as_positions(rows, grad.PLANAR), phase.rows), k)
        is_given = as_positions(index < count, grad.PLANAR)
        is_given &= as_channels(output < outputs, grad.PLANAR)
        arriving = upright(tl.load(grad.start + at, is_given, 0), grad.PLANAR)
        sums = multiply_add(patch, arriving, sums, PRECISION)

    line = (part.to(tl.int64) * groups + group) * outputs + output
    valid = (column < depth)[:, None] & (output < outputs)[None, :]
    tl.store(partial + line[None, :] * depth + column[:, None], sums, valid)
