"""Convolution of sparse input against the dense reference, on each backend."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import skimconv as sc
from sparse.checks import check_conv, random_sparse, rows_at, spread, with_grad
from support import reference
from support.compare import assert_exact, assert_within_rounding
from support.kernels import variants_used
from support.tensors import DTYPES, integers, negated, random_mask, reversed_axes, sliced

pytestmark = pytest.mark.usefixtures("backend")
each_direction = pytest.mark.parametrize("transposed", [False, True])


def pruned(weight, share):
    """In no order."""
    indices = random_mask(*weight.shape, share=share).nonzero()
    indices = indices[torch.randperm(len(indices))].T
    return sc.PrunedWeight.from_coo(indices, weight[tuple(indices)], weight.shape)


@settings(max_examples=60)
@given(st.data())
def test_any_geometry(data):
    rank, transposed = data.draw(st.integers(1, 4)), data.draw(st.booleans())

    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    shape, kernel = each_axis(1, 24 // rank), each_axis(1, 4 if rank < 3 else 3)
    groups, inputs, outputs = (data.draw(st.sampled_from([1, 2, 3])) for _ in range(3))
    options = {"stride": each_axis(1, 3), "dilation": each_axis(1, 2), "groups": groups}
    pairs = list(zip(each_axis(0, 3), each_axis(0, 3), strict=True))
    options["padding"] = data.draw(st.sampled_from([pairs, "same", "valid", "full"]))
    if transposed:
        options["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in options["stride"]]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x, weight = random_sparse(shape, groups * inputs, 0.2), integers(*channels, *kernel)
    function = sc.conv_transpose if transposed else sc.conv
    try:
        with sc.backend("torch"):
            grid = function(torch.empty(x.dense_shape, device="meta"), weight.to("meta"), **options)
    except ValueError:
        assume(False)
    sites = random_sparse(grid.shape[2:], 1) if data.draw(st.booleans()) else None
    weight = pruned(weight, 0.3) if data.draw(st.booleans()) else weight
    check_conv(x, weight, integers(groups * outputs), transposed=transposed, sites=sites, **options)


@each_direction
@pytest.mark.parametrize(
    ("kernel", "dilation"), [(1, 1), (2, 1), (2, 2), (3, 1), (3, 2), (4, 1), (5, 1), (15, 1)]
)
def test_submanifold(kernel, dilation, transposed):
    x, weight = random_sparse((19, 17), 4), integers(4, 4, kernel, kernel)
    options = {"padding": "same", "dilation": dilation}
    assert check_conv(x, weight, transposed=transposed, sites=x, **options).features.any()


@each_direction
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["dense", "depthwise", "pruned"])
def test_dtypes(kind, dtype, transposed):
    x, groups = random_sparse((9, 8, 7), 10, dtype=dtype), 10 if kind == "depthwise" else 1
    weight = integers(10, 10 // groups, 3, 3, 3, dtype=dtype)
    weight = pruned(weight, 0.1) if kind == "pruned" else weight
    options = {"stride": 2, "padding": 1, "groups": groups, "transposed": transposed}
    assert check_conv(x, weight, integers(10, dtype=dtype), **options).features.any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_values_are_summed_in_at_least_float32(dtype):
    x, weight = random_sparse((12, 12), 32, 0.8), torch.randn(16, 32, 5, 5).to(dtype)
    x = x.with_features(torch.randn_like(x.features).to(dtype))
    y, dense = sc.conv(x, weight, padding=2, sites=x), spread(x.features, x)
    expected = rows_at(reference.conv(dense, weight, padding=2), y)
    magnitude = rows_at(reference.conv(dense.abs(), weight.abs(), padding=2), y)
    assert_within_rounding(y.features, *map(reference.as_array, (expected, magnitude)), 32 * 25)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


@pytest.mark.parametrize("lay_out", [sliced, reversed_axes, negated, expanded])
@pytest.mark.parametrize("kind", ["dense", "depthwise", "pruned"])
@pytest.mark.interpreted(every=5)
def test_layouts(kind, lay_out):
    x, groups = random_sparse((9, 8), 6), 6 if kind == "depthwise" else 1
    weight = lay_out(integers(6, 6 // groups, 3, 2))
    if kind == "pruned":
        weight = pruned(weight, 0.3)
        weight = weight.with_values(lay_out(weight.values))
    x, prepare = x.with_features(lay_out(x.features)), None if lay_out is expanded else lay_out
    check_conv(x, weight, lay_out(integers(6)), groups=groups, prepare=prepare)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("kind", ["dense", "grouped", "depthwise", "pruned"])
def test_thousands_of_rows(kind, threads, set_threads):
    set_threads(threads)
    x, groups = random_sparse((70, 61), 12, 0.6), {"grouped": 2, "depthwise": 12}.get(kind, 1)
    weight = integers(24, 12 // groups, 3, 3)
    weight = pruned(weight, 0.1) if kind == "pruned" else weight
    check_conv(x, weight, integers(24), padding=1, groups=groups, sites=x)
    check_conv(x, weight, stride=2, groups=groups)


def test_more_neighbours_than_usual_and_one_channel():
    check_conv(random_sparse((40, 40), 1, 0.9), integers(1, 1, 9, 9), padding="full")


def test_six_axes():
    check_conv(random_sparse((3, 2, 3, 1, 2, 3), 2), integers(3, 2, 2, 1, 3, 1, 2, 2), padding=1)


@pytest.mark.parametrize("padding", [0, 1, "same", [(1, 0), (0, 2)]])
@pytest.mark.parametrize("shape", [(9, 10), (10, 11), (11, 9)])
@pytest.mark.interpreted(every=4)
def test_transpose_to_an_encoders_sites_is_the_gradient(shape, padding):
    x, weight = with_grad(random_sparse(shape, 3)), integers(5, 3, 3, 4)
    y = sc.conv(x, weight, stride=(2, 3), padding=padding)
    grad = integers(*y.features.shape)
    back = sc.conv_transpose(y.with_features(grad), weight, None, (2, 3), padding, sites=x)
    of_x = reference.conv_gradients(spread(grad, y), x.to_dense(), weight, (2, 3), padding)[0]
    assert torch.equal(back.coords, x.coords)
    assert_exact(back.features, rows_at(of_x, x))


@each_direction
@pytest.mark.parametrize("chosen", [False, True])
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.interpreted(every=7)
def test_pruned_weights_with_unused_taps(groups, share, chosen, transposed):
    x, weight = random_sparse((9, 8), 16), integers(16, 16 // groups, 3, 3)
    weight = weight * random_mask(*weight.shape, share=share) * random_mask(3, 3)
    options = {"padding": 1, "groups": groups, "transposed": transposed}
    operands = x, sc.PrunedWeight.from_dense(weight), integers(16)
    check_conv(*operands, sites=x if chosen else None, **options)
    with sc.backend("auto"):
        check_conv(*operands, sites=x if chosen else None, **options)


@each_direction
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.interpreted(every=3)
def test_no_sites(is_pruned, groups, transposed):
    some, none = random_sparse((5, 6), 4), random_sparse((5, 6), 4, 0)
    weight = integers(4, 4 // groups, 3, 3)
    weight = pruned(weight, 0.5) if is_pruned else weight
    options = {"padding": 1, "groups": groups, "transposed": transposed}
    for x, sites in (none, None), (none, none), (none, some), (some, none):
        check_conv(x, weight, integers(4), sites=sites, **options)


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 3), (3, 0)])
@pytest.mark.interpreted
def test_no_channels(inputs, outputs):
    x, weight = random_sparse((5, 6), inputs), integers(outputs, inputs, 3, 3)
    check_conv(x, weight, integers(outputs), padding=1)


@pytest.mark.interpreted
def test_nan_reaches_only_the_outputs_that_read_it():
    x = random_sparse((9, 9), 5)
    x.features[3, 1] = torch.nan
    y = sc.conv(x, integers(7, 5, 3, 3), padding=1)
    near = ((y.coords - x.coords[3]).abs() <= torch.tensor([0, 1, 1])).all(1)
    assert torch.equal(y.features.isnan(), near[:, None].expand(-1, 7))


@each_direction
@pytest.mark.parametrize("kind", ["strided", "submanifold", "depthwise", "pruned"])
def test_second_derivatives(kind, transposed):
    x, groups = random_sparse((4, 5), 2, dtype=torch.float64), 2 if kind == "depthwise" else 1
    weight = torch.randn(2, 2 // groups, 3, 3, dtype=torch.float64)
    pattern = pruned(weight, 0.3)
    options = {"sites": x} if kind == "submanifold" else {"stride": 2}

    def run(features, values, bias):
        operands = (
            x.with_features(features),
            pattern.with_values(values) if kind == "pruned" else values,
        )
        function = sc.conv_transpose if transposed else sc.conv
        return function(*operands, bias, padding=1, groups=groups, **options).features

    inputs = x.features, pattern.values if kind == "pruned" else weight, torch.randn(2).double()
    assert torch.autograd.gradgradcheck(run, [t.requires_grad_() for t in inputs], fast_mode=True)


def test_backward_uses_the_backend_of_its_forward(backend):
    x = with_grad(random_sparse((6, 6), 4))
    y = sc.max_pool(sc.conv(x, integers(4, 4, 3, 3).requires_grad_()), 2)
    is_llvm = backend in ("llvm", "auto") and x.features.is_cpu
    with sc.backend("torch" if is_llvm else "llvm"), variants_used() as used:
        y.features.sum().backward()
    assert bool(used) == is_llvm


def test_weights_are_read_on_every_call():
    x, weight = random_sparse((6, 6), 4), pruned(integers(4, 4, 3, 3), 0.4)
    for name in "auto", sc.backends.current_backend():
        with sc.backend(name):
            before = sc.conv(x, weight).features
            weight.values.data *= 2
            assert_exact(sc.conv(x, weight).features, 2 * before)


def test_the_same_bits_in_every_run():
    x, weight = random_sparse((60, 60), 16, 0.5), torch.randn(16, 16, 3, 3, requires_grad=True)
    features, runs = torch.randn_like(x.features).requires_grad_(), []
    for _ in range(3):
        y = sc.conv(sc.SparseTensor(features, x.coords, (60, 60)), weight, stride=2).features
        runs.append([y, *torch.autograd.grad(y.square().sum(), (features, weight))])
    torch.testing.assert_close(runs[1:], [runs[0]] * 2, rtol=0, atol=0)
