"""SBNet's interface against plain PyTorch, where the original is wrong too."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from skimconv.compat import sbnet
from support.compare import assert_exact
from support.tensors import integers, random_mask

ONES = [1, 1, 1, 1]


def dense_conv(x, w, strides, padding):
    amounts = []
    for size, kernel, stride in zip(x.shape[1:3], w.shape[:2], strides[1:3], strict=True):
        total = max(kernel - (size % stride or stride), 0) if padding == "SAME" else 0
        amounts = [total // 2, total - total // 2, *amounts]
    padded = F.pad(x.movedim(3, 1), amounts)
    return F.conv2d(padded, w.permute(3, 2, 0, 1), stride=strides[1:3]).movedim(1, 3)


def tiles_of(rows, tile, shape):
    active = torch.zeros(*shape[:3], 1, dtype=torch.bool)
    for n, i, j in rows.tolist():
        active[n, i * tile[0] : (i + 1) * tile[0], j * tile[1] : (j + 1) * tile[1]] = True
    return active


# Size, kernel, stride, and the outputs of a block.
axes = st.tuples(st.integers(1, 14), st.integers(1, 4), st.integers(1, 3), st.integers(1, 5))


@settings(max_examples=40)
@given(axes, axes, st.sampled_from(["SAME", "VALID"]))
def test_a_full_mask_gives_the_dense_result(backend, rows, columns, padding):
    size, kernel, stride, tile = zip(rows, columns, strict=True)
    size = size if padding == "SAME" else np.maximum(size, kernel)
    bsize = [1, *(np.multiply(stride, tile) - stride + kernel), 1]
    # In float32, PyTorch 2.13's weight gradient of some strided 1 x 1 layers is wrong at random.
    x = integers(2, *size, 2, dtype=torch.float64).requires_grad_()
    w = integers(*kernel, 2, 2, dtype=torch.float64).requires_grad_()
    mask, strides = torch.ones(2, *size), [1, *stride, 1]
    expected = dense_conv(x, w, strides, padding)
    assert sbnet.calc_out_size_4d(x.shape, w.shape, strides, padding) == list(expected.shape)

    def listed(bsize):
        return sbnet.convert_mask_to_block_indices(mask, bsize, w.shape, strides, padding, 0)

    params = sbnet.calc_block_params(x.shape, bsize, w.shape, strides, padding)
    found = sbnet.convert_mask_to_indices_custom(mask, params, 0)
    assert len(found.active_block_indices) == 2 * np.prod(params.bcount)
    stack = sbnet.sparse_gather(x, *found[::-1], params.bsize, params.bstrides, params.boffset)
    stack, base = dense_conv(stack, w, strides, "VALID"), torch.full_like(expected, torch.nan)
    results = [
        sbnet.sparse_scatter(stack, *found[::-1], base, tile, tile, (0, 0), add=False),
        sbnet.sparse_conv2d(x, w, listed(bsize), strides, padding),
        sbnet.sparse_conv2d_matmul(x, w, listed([1, *kernel, 1]), strides, padding),
        sbnet.mask_conv2d(x, w, mask, strides, padding),
    ]
    if (stride, padding) == ((1, 1), "SAME"):
        results.append(sbnet.sparse_conv2d_custom(x, w, found, params, strides))
    upstream = integers(*expected.shape)
    gradients = torch.autograd.grad(expected, (x, w), upstream)
    for y in results:
        assert_exact(y, expected)
        for ours, theirs in zip(torch.autograd.grad(y, (x, w), upstream), gradients, strict=True):
            assert_exact(ours, theirs)


# Count, size, stride and offset.
grid_axes = st.tuples(st.integers(0, 5), st.integers(1, 5), st.integers(1, 5), st.integers(-7, 9))


@settings(max_examples=40)
@given(grid_axes, grid_axes, st.sampled_from([-0.5, 0, 0.25, 2]), st.booleans())
def test_reduce_mask_follows_its_rules(backend, rows, columns, tol, avgpool):
    counts, size, stride, offset = zip(rows, columns, strict=True)
    mask = integers(2, 7, 9) * random_mask(2, 7, 9)
    mask[1, 3, 4] = torch.nan
    expected = []
    for n, *position in itertools.product(range(2), *map(range, counts)):
        starts = np.multiply(position, stride) + offset
        cells = mask[(n, *map(slice, starts.clip(0), (starts + size).clip(0)))]
        if cells.sum() / np.prod(size) > tol if avgpool else (cells > tol).any():
            expected.append([n, *position])
    indices, count = sbnet.reduce_mask(mask, counts, size, stride, offset, tol, avgpool)
    assert (indices.tolist(), count.tolist()) == (expected, [len(expected)])
    assert (indices.dtype, indices.shape[1:], count.dtype) == (torch.int32, (3,), torch.int32)


@pytest.mark.parametrize("share", [0, 0.03])
def test_what_inactive_positions_hold(share, backend):
    x, w, mask = integers(2, 9, 11, 2), integers(3, 3, 2, 2), random_mask(2, 9, 11, share=share)
    geometry, dense = ([1, 5, 4, 1], w.shape, ONES, "SAME"), dense_conv(x, w, ONES, "SAME")
    params = sbnet.calc_block_params(torch.tensor(x.shape), *geometry, static=False)
    found = sbnet.convert_mask_to_indices_custom(mask, params, 0)
    active = tiles_of(found.active_block_indices, params.bsize_out, x.shape)
    cells = sbnet.convert_mask_to_block_indices(mask, *geometry, 0)
    assert_exact(sbnet.sparse_conv2d(x, w, cells, ONES, "SAME"), dense * active)
    assert_exact(
        sbnet.sparse_conv2d(x, w, cells.repeat(2, 1, 1, 1), ONES, "SAME"), 2 * dense * active
    )
    pooled = F.max_pool2d(mask / 2, 3, 1, 1)[..., None]
    assert_exact(sbnet.mask_conv2d(x, w, mask / 2, ONES, "SAME"), dense * pooled)
    expected = torch.where(active, dense, x)
    assert_exact(sbnet.sparse_conv2d_custom(x, w, found, params, ONES), expected)
    assert sbnet.sparse_conv2d_custom(x, w, found, params, ONES, use_var=True) is x
    assert_exact(x, expected)


def test_transposed_stacks_old_keywords_and_spare_rows(backend):
    x = torch.randn(1, 4, 5, 2, dtype=torch.float64, requires_grad=True)
    listed = [2], torch.tensor([[0, 0, 0], [0, 1, 1], [-7, 999, 0]], dtype=torch.int16)
    grid = {"bsize": [3, 4], "bstride": [2, 2], "boffset": [-1, 0]}
    stack = sbnet.sparse_gather(x, *listed, **grid, transpose=True)
    assert_exact(stack.movedim(1, 3), sbnet.sparse_gather(x, *listed, *grid.values()))

    def added(stack, base):
        return sbnet.sparse_scatter(
            stack, *listed, base, **grid, add=True, atomic=True, transpose=True
        )

    assert torch.autograd.gradcheck(added, (stack.detach().requires_grad_(), x))
    with pytest.raises(TypeError, match="both were given"):
        sbnet.sparse_gather(x, *listed, **grid, dynamic_bsize=[3, 4])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": torch.ones(1, 3, 2, 2)}, r"x has shape .* must have \[1, 2, 2, 3\]"),
        ({"x": torch.ones(2, 2, 2, 3)}, "x has shape"),
        ({"active_block_indices": torch.tensor([[1, 0, 0]])}, "out of range"),
        ({"active_block_indices": torch.tensor([[0, -1, 0]])}, "out of range"),
        ({"active_block_indices": torch.tensor([[0, 0, 6]])}, "out of range"),
        ({"active_block_indices": torch.tensor([[0, 0]])}, r"must be \[M, 3\]"),
        ({"bin_counts": [2]}, "has 1 rows"),
        ({"bin_counts": [-1]}, "bin_counts is"),
        ({"bsize": [2, 2, 2]}, "bsize is"),
        ({"bstride": [0, 2]}, "bstride is"),
        ({"bstride": [1, 2], "add": True}, "needs atomic=True"),
    ],
)
def test_a_bad_scatter_leaves_the_base_untouched(changed, message, backend):
    base = torch.zeros(1, 4, 4, 3)
    good = {"x": torch.ones(1, 2, 2, 3), "ybase": base, "add": False}
    good |= {"bin_counts": [1], "active_block_indices": torch.tensor([[0, 1, 1]])}
    good |= {"bsize": [2, 2], "bstride": [2, 2], "boffset": [0, 0]}
    with pytest.raises(ValueError, match=message):
        sbnet.sparse_scatter_var(**good | changed)
    assert not base.any()
    assert sbnet.sparse_scatter_var(**good) is base
    assert base.sum() == 12


def test_bad_masks_and_convolutions():
    x, w = torch.ones(1, 6, 6, 2), torch.ones(3, 3, 2, 2)
    params = sbnet.calc_block_params(x.shape, [1, 4, 4, 1], w.shape, ONES, "SAME")
    found = sbnet.convert_mask_to_indices_custom(x[..., :1], params, 0)
    cells = sbnet.upsample_indices(found.active_block_indices, [1, 4, 4, 1], [1, 2, 2, 1])
    for message, function, *arguments in [
        ("mask has shape", sbnet.convert_mask_to_indices_custom, x, params, 0),
        ("padding is", sbnet.calc_padding_4d, x.shape, w.shape, ONES, "same"),
        ("bsize is", sbnet.calc_block_params, x.shape, [1, 4, 4, 1], w.shape, [1, 2, 2, 1], "SAME"),
        ("out of range", sbnet.sparse_conv2d, x, w, cells, ONES, "VALID"),
        ("not adjacent", sbnet.sparse_conv2d, x, w, cells.flip(1), ONES, "SAME"),
        ("kernel's size", sbnet.sparse_conv2d_matmul, x, w, cells, ONES, "SAME"),
        ("input channels", sbnet.sparse_conv2d, x, w[:, :, :1], cells, ONES, "SAME"),
        ("output channels", sbnet.sparse_conv2d_custom, x, w[..., :1], found, params, ONES),
        ("strides is", sbnet.sparse_conv2d_custom, x, w, found, params, [1, 2, 2, 1]),
        ("needs it", sbnet.SparseResBlockBottleneck, [w.shape] * 3, [1, 2, 2, 1]),
        ("ksize_list is", sbnet.SparseResBlockBottleneck, [w.shape] * 2, ONES),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)


def kernel_shapes(kernels, outputs=4):
    channels = itertools.pairwise([4, 2, 3, outputs])
    return [[k, k, *pair] for k, pair in zip(kernels, channels, strict=True)]


@pytest.mark.parametrize("size", [(9, 12), (8, 7)], ids=str)
@pytest.mark.parametrize(
    ("kernels", "stride", "projects", "no_activation"),
    [
        ((1, 3, 1), 1, False, False),
        ((1, 3, 1), 2, True, False),
        ((3, 2, 2), 1, True, True),
        ((3, 3, 3), 3, True, False),
    ],
)
def test_the_residual_block_equals_the_dense_one_on_active_tiles(
    size, kernels, stride, projects, no_activation, backend
):
    sizes, strides = kernel_shapes(kernels, 5 if projects else 4), [1, stride, stride, 1]
    project = torch.randn(1, 1, 4, 5) if projects else None
    options = sizes, strides, False, "NHWC", project, no_activation
    sparse, dense = (
        sbnet.sparse_res_block_bottleneck(*options),
        sbnet.res_block_bottleneck(*options),
    )
    for name, value in dense.state_dict().items():
        if ".bn." in name and value.is_floating_point():
            value.uniform_(*(0.1, 0.4) if "mean" in name else (0.5, 1.5))
    sparse.load_state_dict(dense.state_dict())

    x = expected = torch.randn(2, *size, 4)
    for layer, steps in (dense.sub1, strides), (dense.sub2, ONES), (dense.sub3, ONES):
        if layer.bn is not None:
            normal = (expected - layer.bn.running_mean) / (layer.bn.running_var + 0.001).sqrt()
            expected = (normal * layer.bn.weight + layer.bn.bias).relu()
        expected = dense_conv(expected, layer.w, steps, "SAME")
    shortcut = dense_conv(x, project, strides, "SAME") if projects else x
    torch.testing.assert_close(dense(x), expected + shortcut)

    block = kernels[0] + stride * (sum(kernels[1:]) - 1)
    params = sbnet.calc_block_params_res_block(
        x.shape, [1, block, block, 1], sizes, strides, "SAME"
    )
    assert params.bsize_out == (2, 2)
    mask = torch.ones(2, *size)
    mask[1, 1:] = 0
    found = sbnet.convert_mask_to_indices_custom(mask, params, 0)
    active = tiles_of(found.active_block_indices, params.bsize_out, expected.shape)
    assert active[0].all()
    torch.testing.assert_close(sparse(x, found, params), expected * active + shortcut)
    with torch.no_grad():
        target = x.clone()
        y = sparse(target, found, params, use_var=True)
    assert (y is target) != projects
    torch.testing.assert_close(y, expected * active + shortcut)


def test_training_takes_its_statistics_from_the_stack(backend):
    x, sizes = torch.randn(2, 9, 9, 4) + 1, kernel_shapes((1, 3, 1))
    block = sbnet.SparseResBlockBottleneck(sizes, ONES)
    params = sbnet.calc_block_params_res_block(x.shape, [1, 5, 5, 1], sizes, ONES, "SAME")
    nothing = sbnet.convert_mask_to_indices_custom(torch.zeros(2, 9, 9), params, 0)
    assert_exact(block(x, nothing, params), x)
    found = sbnet.convert_mask_to_indices_custom(random_mask(2, 9, 9, share=0.02), params, 0)
    block(x, found, params).square().sum().backward()
    stack = sbnet.sparse_gather(x, *found[::-1], params.bsize, params.bstrides, params.boffset)
    torch.testing.assert_close(1000 * block.sub1.bn.running_mean, stack.mean((0, 1, 2)))
    assert all(each.grad.isfinite().all() and each.grad.any() for each in block.parameters())


def test_training_on_one_block_with_one_output(backend):
    x, sizes = torch.randn(1, 5, 5, 4), kernel_shapes((1, 3, 1))
    block = sbnet.SparseResBlockBottleneck(sizes, ONES)
    torch.nn.init.ones_(block.sub3.bn.bias)  # which is all that a lone cell keeps
    params = sbnet.calc_block_params_res_block(x.shape, [1, 3, 3, 1], sizes, ONES, "SAME")
    y = block(x, sbnet.ReduceMask(torch.tensor([[0, 2, 3]]), [1]), params)
    y.sum().backward()
    expected = x.clone()
    expected[0, 2, 3] += block.sub3.w.sum((0, 1, 2))
    torch.testing.assert_close(y, expected)
    assert all(each.isfinite().all() for each in block.buffers())


def test_arguments_of_the_wrong_type_are_named():
    x, w, mask = torch.ones(1, 8, 8, 4), torch.ones(3, 3, 4, 4), torch.ones(1, 8, 8)
    geometry = [1, 3, 3, 1], w.shape, ONES, "SAME"
    params = sbnet.calc_block_params(x.shape, *geometry)
    found = sbnet.convert_mask_to_indices_custom(mask, params, torch.tensor(0.5))
    cells = sbnet.convert_mask_to_block_indices(mask, *geometry, 0)
    packed = mask.byte().view(torch.bits8)
    grid = params.bsize, params.bstrides, params.boffset
    for name, function, *arguments in [
        ("mask", sbnet.convert_mask_to_indices_custom, packed, params, 0),
        ("mask", sbnet.convert_mask_to_indices_custom, mask * 1j, params, 0),
        ("mask", sbnet.convert_mask_to_indices, packed, *geometry, 0),
        ("mask", sbnet.mask_conv2d, x, w, packed, ONES, "SAME"),
        ("tol", sbnet.convert_mask_to_indices_custom, mask, params, None),
        ("tol", sbnet.convert_mask_to_indices_custom, mask, params, torch.zeros(8)),
        ("active_block_indices", sbnet.sparse_gather, x, [1], None, *grid),
        ("active_block_indices", sbnet.sparse_gather, x, [1], packed[0, :, :3], *grid),
        ("active_block_indices", sbnet.sparse_gather, x, [1], found[0].to_sparse(), *grid),
        ("indices", sbnet.sparse_conv2d_custom, x, w, tuple(found), params, ONES),
        ("block_params", sbnet.sparse_conv2d_custom, x, w, found, tuple(params), ONES),
        ("w", sbnet.sparse_conv2d_matmul, x, w.double(), cells, ONES, "SAME"),
    ]:
        with pytest.raises(TypeError, match=f"^{name} "):
            function(*arguments)
