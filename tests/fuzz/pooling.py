"""Pooling of dense input, with its indices and gradient."""

import torch

from fuzz import geometry
from fuzz.operands import laid_out, operand
from pool.checks import check_average, check_max


def _check(draw, sizes, is_max, options):
    # The reference's time goes by positions, so channels are what makes a case large.
    channels = draw.edge(129) if draw.chance(0.95) else draw.randint(200, 600)
    x = operand(draw, "x", (draw.randint(1, 2), channels, *sizes), writable=True)
    if is_max and draw.chance(0.3):
        x.masked_fill_(torch.rand(x.shape) < 0.2, draw.choice([torch.nan, -torch.inf]))
    draw.note(is_max=is_max, options=options)
    check = check_max if is_max else check_average
    check(x, arrange=lambda grad: laid_out(draw, "grad", grad), **options)


def sliding(draw):
    axes, is_max = geometry.windows(draw, draw.rank(), 12), draw.chance(0.5)
    padding = geometry.padding(draw, axes) if len(axes) < 4 else draw.choice(["same", "valid"])
    options = dict(zip(["kernel_size", "stride", "dilation"], zip(*axes, strict=True), strict=True))
    options |= {"padding": padding, "ceil_mode": draw.chance(0.3)}
    if not is_max:
        options["count_include_pad"] = draw.chance(0.5)
        options["divisor_override"] = draw.choice([None, None, None, 3, -2])
    _check(draw, geometry.fitted(draw.sizes(len(axes), 40), axes, padding), is_max, options)


def adaptive(draw):
    rank = draw.rank()
    _check(draw, draw.sizes(rank, 64), draw.chance(0.5), {"output_size": draw.sizes(rank, 24)})
