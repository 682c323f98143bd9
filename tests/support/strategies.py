"""Hypothesis strategies for valid convolutions."""

from hypothesis import strategies as st

from support.cases import case

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

seeds = st.integers(0, 2**16)


@st.composite
def _axes(draw, longest, transposed, mode):
    """(size, kernel, stride, dilation, padding, output padding), with at least one output."""
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 3))
    window = (kernel - 1) * dilation + 1
    if transposed:
        size = draw(st.integers(1, longest))
        spare = (size - 1) * stride + window - 1
        before = draw(st.integers(0, min(spare, window + 1)))
        after = draw(st.integers(0, min(spare - before, window + 1)))
        extra = draw(st.integers(0, max(stride, dilation) - 1))
        return size, kernel, stride, dilation, (before, after), extra
    before, after = (draw(st.integers(0, window + 1)) for _ in range(2))
    needed = {"reflect": max(before, after) + 1, "circular": max(before, after)}.get(mode, 1)
    size = max(window - before - after, needed, 1) + draw(st.integers(0, longest - 1))
    return size, kernel, stride, dilation, (before, after), 0


@st.composite
def cases(draw, transposed=False, modes=("zeros",), max_rank=3):
    rank = draw(st.integers(1, max_rank))
    mode = "zeros" if transposed else draw(st.sampled_from(modes))
    axes = [draw(_axes({1: 40, 2: 9}.get(rank, 3), transposed, mode)) for _ in range(rank)]
    spatial, kernel, stride, dilation, padding, extra = zip(*axes, strict=True)
    return case(
        spatial,
        kernel,
        inputs=draw(st.sampled_from([1, 2, 3, 9])),
        outputs=draw(st.sampled_from([1, 2, 5, 17])),
        groups=draw(st.integers(1, 3)),
        batch=draw(st.integers(1, 3)),
        transposed=transposed,
        stride=stride,
        dilation=dilation,
        padding=padding,
        **({"output_padding": extra} if transposed else {"padding_mode": mode}),
    )
