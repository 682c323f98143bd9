"""Output sizes, padding and block grids, by TensorFlow's rules."""

from collections.abc import Sequence
from typing import NamedTuple

from skimconv.compat.sbnet.arguments import Pair, Vector, number, spatial, vector
from skimconv.geometry import Axis


class BlockParams(NamedTuple):
    """`(height, width)` pairs. `bsize` includes the halo; outputs of `bsize_out` tile the map."""

    bsize: Pair
    bsize_out: Pair
    boffset: Pair
    bcount: Pair
    bstrides: Pair


def _is_same(padding: str) -> bool:
    if padding not in ("SAME", "VALID"):
        raise ValueError(f'padding is {padding!r}, but must be "SAME" or "VALID"')
    return padding == "SAME"


def calc_out_size_1d(in_size: int, ksize: int, stride: int, padding: str) -> int:
    size, kernel = number("in_size", in_size, 0), number("ksize", ksize, 1)
    starts = size if _is_same(padding) else max(size - kernel + 1, 0)
    return -(-starts // number("stride", stride, 1))


def calc_padding_1d(in_size: int, out_size: int, ksize: int, stride: int, padding: str) -> int:
    """The padding of both sides together."""
    last_start = (number("out_size", out_size, 0) - 1) * number("stride", stride, 1)
    missing = last_start + number("ksize", ksize, 1) - number("in_size", in_size, 0)
    return max(missing, 0) if _is_same(padding) else 0


def _axis_of(size: int, kernel: int, stride: int, padding: str) -> Axis:
    output = calc_out_size_1d(size, kernel, stride, padding)
    before = calc_padding_1d(size, output, kernel, stride, padding) // 2
    return Axis(size, output, kernel, stride, 1, before)


def axes_of(in_size: Vector, ksize: Vector, strides: Vector, padding: str) -> list[Axis]:
    kernel, steps = vector("ksize", ksize, 4, 1)[:2], spatial("strides", strides)
    sides = zip(vector("in_size", in_size, 4, 0)[1:3], kernel, steps, strict=True)
    return [_axis_of(*side, padding) for side in sides]


def calc_out_size_4d(in_shape: Vector, ksize: Vector, strides: Vector, padding: str) -> list[int]:
    """`[N, Oh, Ow, Cout]`."""
    rows, columns = axes_of(in_shape, ksize, strides, padding)
    return [int(in_shape[0]), rows.output, columns.output, int(ksize[3])]


def calc_padding_4d(
    in_shape: Vector, ksize: Vector, strides: Vector, padding: str
) -> tuple[int, int, int, int]:
    """`(top, bottom, left, right)`. An odd cell goes to the bottom or the right."""
    rows, columns = axes_of(in_shape, ksize, strides, padding)
    return rows.before, max(rows.after, 0), columns.before, max(columns.after, 0)


def block_params_of(axes: Sequence[Axis], bsize: Sequence[int]) -> BlockParams:
    sides = []
    for axis, block in zip(axes, bsize, strict=True):
        if block < axis.kernel or (block - axis.kernel) % axis.stride:
            raise ValueError(
                f"bsize is {list(bsize)}, but must be the kernel's size ({axis.kernel}) plus a "
                f"multiple of the stride ({axis.stride})"
            )
        outputs = (block - axis.kernel) // axis.stride + 1
        count = -(-axis.output // outputs)
        sides.append((block, outputs, -axis.before, count, outputs * axis.stride))
    return BlockParams(*zip(*sides, strict=True))


def block_padding(axes: Sequence[Axis], params: BlockParams) -> list[Pair]:
    """The convolution's padding, and at the end as much more as whole blocks need."""
    pairs = []
    for axis, block, step in zip(axes, params.bsize, params.bstrides, strict=True):
        after = max(axis.after, 0)
        pairs.append((axis.before, after + (block - axis.before - axis.input - after) % step))
    return pairs


def calc_block_params(
    in_size: Vector,
    bsize: Vector,
    ksize: Vector,
    strides: Vector,
    padding: str,
    static: bool = True,
) -> BlockParams:
    """The fewest blocks of `bsize` that cover a convolution's output. `static` has no effect."""
    return block_params_of(axes_of(in_size, ksize, strides, padding), spatial("bsize", bsize))


def chained_axes(
    in_size: Vector, ksize_list: Sequence[Vector], strides: Vector, padding: str
) -> list[Axis]:
    """Layers, of which only the first has `strides`, as one with their receptive field."""
    if not len(ksize_list):
        raise ValueError("ksize_list is empty, but needs a kernel shape for each layer")
    axes = axes_of(in_size, ksize_list[0], strides, padding)
    for ksize in ksize_list[1:]:
        for side, kernel in enumerate(vector("ksize", ksize, 4, 1)[:2]):
            whole = axes[side]
            layer = _axis_of(whole.output, kernel, 1, padding)
            axes[side] = whole._replace(
                output=layer.output,
                kernel=whole.kernel + (kernel - 1) * whole.stride,
                before=whole.before + layer.before * whole.stride,
            )
    return axes


def calc_block_params_res_block(
    in_size: Vector, bsize: Vector, ksize_list: Sequence[Vector], strides: Vector, padding: str
) -> BlockParams:
    """`calc_block_params` for a chain of layers, of which only the first has `strides`."""
    axes = chained_axes(in_size, ksize_list, strides, padding)
    return block_params_of(axes, spatial("bsize", bsize))
