"""`sc.Blocks` against dense layers, among PyTorch's tools, and on bad input."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import skimconv as sc
from support.compare import assert_exact
from support.tensors import channels_last, integers, random_mask

CONVS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
axes = st.tuples(st.integers(1, 11), st.integers(1, 6), st.integers(0, 2), st.integers(0, 2))


def active_tiles(mask, size):
    """[N, 1, *spatial], set throughout each tile that holds a set pixel."""
    tiles = torch.zeros_like(mask, dtype=torch.bool)
    for sample, *pixel in mask.nonzero().tolist():
        box = (slice(at // n * n, at // n * n + n) for at, n in zip(pixel, size, strict=True))
        tiles[(sample, *box)] = True
    return tiles[:, None]


@settings(max_examples=50)
@given(st.lists(axes, min_size=1, max_size=3), st.sampled_from([0, 0.05, 1]), st.booleans())
def test_active_tiles_equal_the_dense_layer(backend, sides, share, round_up):
    spatial, size, before, after = zip(*sides, strict=True)
    halo, conv = list(zip(before, after, strict=True)), CONVS[len(sides)]
    x, base = integers(2, 2, *spatial).requires_grad_(), integers(2, 3, *spatial).requires_grad_()
    weight = integers(3, 2, *(1 + sum(pair) for pair in halo))
    mask, upstream = random_mask(2, *spatial, share=share), integers(*base.shape)
    blocks = sc.Blocks(mask, size, halo, round_up=round_up)
    y = blocks.scatter(conv(blocks.gather(x), weight), base)
    dense = conv(F.pad(x, [n for pair in halo[::-1] for n in pair]), weight)
    expected = torch.where(active_tiles(mask, size), dense, base)
    assert_exact(y, expected)
    gradients = (torch.autograd.grad(each, (x, base), upstream) for each in (y, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert_exact(ours, theirs)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.interpreted(every=2)
def test_a_padded_layer_has_its_halo_cropped(inplace, backend):
    x, weight, mask = (
        integers(2, 3, 13, 17),
        integers(3, 3, 3, 5),
        random_mask(2, 13, 17, share=0.02),
    )
    blocks, base = sc.Blocks(mask, (4, 5), (1, 2)), channels_last(x)
    stack = F.conv2d(blocks.gather(base), weight, padding="same")
    y = blocks.scatter(stack, base, add=True, inplace=inplace)
    assert (y is base) == inplace
    assert_exact(y, x + F.conv2d(x, weight, padding="same") * active_tiles(mask, (4, 5)))


@pytest.mark.parametrize("shape", [(6, 7), (1, 6, 7), (1, 1, 6, 7)], ids=str)
@pytest.mark.parametrize("round_up", [False, True])
def test_one_mask_serves_a_batch(shape, round_up, backend):
    mask, x = random_mask(1, 6, 7, share=0.12), integers(3, 2, 6, 7)
    blocks = sc.Blocks(mask.view(shape), 1, 1, round_up=round_up)
    assert len(blocks.gather(x)) == 3 * len(blocks)
    assert_exact(blocks.scatter(blocks.gather(x), torch.zeros_like(x)), x * mask)


def test_any_non_zero_value_is_active(backend):
    mask = torch.tensor([0, 0, -1, 1, 0, torch.nan, 0, 0, 1e-300], dtype=torch.float64)
    assert sc.Blocks(mask, 2, 3).indices.tolist() == [[0, 1], [0, 2], [0, 4]]


@pytest.mark.interpreted
def test_four_dimensions(backend):
    mask, x = random_mask(2, 3, 4, 5, 6, share=0.01), integers(2, 2, 3, 4, 5, 6)
    blocks = sc.Blocks(mask, 2, 1, ndim=4)
    y = blocks.scatter(blocks.gather(x), torch.zeros_like(x))
    assert_exact(y, x * active_tiles(mask, (2,) * 4))


def test_counts_are_rounded_to_a_few_sizes():
    counts = [len(sc.Blocks(torch.arange(20) < n, 1, 0, round_up=True)) for n in range(21)]
    assert counts == [0, 1, 2, 3, 4, 6, 6, 8, 8, *[12] * 4, *[16] * 4, *[20] * 4]


@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (2, 0, 4, 4), (2, 2, 0, 4)], ids=str)
@pytest.mark.interpreted
def test_empty_maps(shape, backend):
    x, blocks = torch.ones(shape), sc.Blocks(torch.ones(shape[0], *shape[2:]), 2, 1)
    assert blocks.scatter(blocks.gather(x), x).shape == shape


@pytest.fixture
def blocks():
    """Three tiles of 4 x 4 in a batch of two 8 x 8 maps."""
    mask = torch.zeros(2, 8, 8)
    mask[0, 0, 0] = mask[0, 1, 7] = mask[1, 5, 5] = 1
    return sc.Blocks(mask, 4, 1)


def test_opcheck(backend):
    x, stack = channels_last(torch.randn(2, 3, 5, 6)), torch.randn(2, 3, 2, 4)
    corners, operators = torch.tensor([[0, -1, 2], [0, 0, 3]]), torch.ops.skimconv
    learned_x, learned_stack = (each.clone().requires_grad_() for each in (x, stack))
    for operator, arguments in [
        (operators.gather_blocks, (learned_x, corners, [2, 4])),
        (operators.sum_blocks, (learned_stack, corners, [2, 3, 5, 6], True)),
        (operators.scatter_blocks, (learned_stack, corners, learned_x, False)),
        (operators.scatter_blocks_into, (stack, corners, x, True)),
    ]:
        results = torch.library.opcheck(operator.default, (*arguments, backend))
        assert set(results.values()) == {"SUCCESS"}


def test_compiles_whole_and_works_under_torch_func(blocks):
    def loss(x):
        return blocks.scatter(blocks.gather(x).square(), x).square().sum()

    torch.compiler.reset()
    x = integers(2, 3, 8, 8).requires_grad_()
    (expected,) = torch.autograd.grad(loss(x), x)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_exact(torch.autograd.grad(compiled(x), x)[0], expected)
    assert_exact(torch.vmap(torch.func.grad(loss))(torch.stack([-x, x]))[1], expected)


def test_autocast_keeps_the_dtype_of_base(blocks, backend):
    x, weight = integers(2, 3, 8, 8), integers(3, 3, 3, 3, most=1)
    expected = blocks.scatter(F.conv2d(blocks.gather(x), weight), x)
    with torch.autocast(torch.get_default_device().type):
        y = blocks.scatter(F.conv2d(blocks.gather(x), weight), x)
    assert y.dtype == torch.float32
    assert_exact(y, expected)


@pytest.mark.interpreted
def test_autograd_sees_a_scatter_in_place(blocks, backend):
    base, scale = integers(2, 3, 8, 8), torch.ones((), requires_grad=True)
    loss = (base * scale).sum()
    blocks.scatter(integers(3, 3, 4, 4), base, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"mask": torch.ones(1, 3, 8, 8)}, ValueError, r"mask has shape \[1, 3, 8, 8\]"),
        ({"mask": [[1]]}, TypeError, "mask is a list"),
        ({"mask": torch.ones(())}, ValueError, "mask gives 0 spatial axes"),
        ({"size": 0}, ValueError, "size is 0"),
        ({"size": 2.0}, TypeError, "size is 2.0"),
        ({"size": (2, 2, 2)}, ValueError, "mask has shape"),
        ({"halo": -1}, ValueError, "halo is -1"),
        ({"halo": None}, TypeError, "halo is None"),
        ({"halo": [(1, 2, 3), 1]}, ValueError, "halo is"),
        ({"round_up": 8}, TypeError, "round_up is 8"),
    ],
)
def test_bad_blocks(changed, error, message):
    with pytest.raises(error, match=message):
        sc.Blocks(**{"mask": torch.ones(8, 8), "size": 4, "halo": 1, **changed})


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 3, 8, 9), ValueError, r"must be \[2, C, 8, 8\]"),
        (torch.ones(3, 3, 8, 8), ValueError, r"must be \[2, C, 8, 8\]"),
        (torch.ones(2, 3, 8), ValueError, "ndim="),
        (torch.ones(2, 3, 8, 8).long(), TypeError, "x is torch.int64"),
        (torch.ones(2, 3, 8, 8, device="meta"), ValueError, "x is on meta"),
    ],
)
def test_bad_maps(x, error, message, blocks, backend):
    with pytest.raises(error, match=message):
        blocks.gather(x)


@pytest.mark.parametrize(
    ("stack", "error", "message"),
    [
        (torch.ones(3, 3, 5, 5), ValueError, r"\[3, 3, 4, 4\] \(the tiles\) or \[3, 3, 6, 6\]"),
        (torch.ones(3, 3, 4, 6), ValueError, "stack has shape"),
        (torch.ones(2, 3, 4, 4), ValueError, "stack has shape"),
        (torch.ones(3, 2, 4, 4), ValueError, "stack has shape"),
        (torch.ones(3, 3, 4, 4).double(), TypeError, "stack is torch.float64"),
        (torch.ones(3, 3, 4, 4, requires_grad=True), ValueError, "stack requires grad"),
    ],
)
def test_a_bad_stack_leaves_base_untouched(stack, error, message, blocks, backend):
    base = torch.zeros(2, 3, 8, 8)
    with pytest.raises(error, match=message):
        blocks.scatter(stack, base, inplace=True)
    assert not base.any()


def test_base_needs_memory_of_its_own(blocks, backend):
    base, stack = torch.zeros(2, 3, 8, 8), torch.ones(3, 3, 4, 4)
    with pytest.raises(ValueError, match="base shares memory with stack"):
        blocks.scatter(base.flatten()[:144].view_as(stack), base, inplace=True)
    with pytest.raises(ValueError, match=r"base has shape .* overlaps itself"):
        blocks.scatter(stack, base[:1].expand_as(base), inplace=True)
    stack.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="stack needs 576 bytes"):
        blocks.scatter(stack, base)


def test_a_packed_mask_is_refused():
    with pytest.raises(TypeError, match=r"mask is torch\.bits8"):
        sc.Blocks(torch.ones(8, 8, dtype=torch.uint8).view(torch.bits8), 4, 1)
