"""Rows that share a site: known answers, a plain list of pairs, and spconv on one thread."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skimconv.compat import spconv as ours
from skimconv.compat.spconv import submanifold

# Raised by spconv's own dense() and sparse_add.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Using a non-tuple sequence:UserWarning", "ignore:Sparse invariant checks:UserWarning"
)
SHAPES = [(20,), (7, 6), (4, 5, 6), (3, 4, 3, 4)]


@pytest.fixture
def theirs(monkeypatch, set_threads):
    """On more threads its CPU build races, and its backward asks for a CUDA stream."""
    package = pytest.importorskip("spconv.pytorch", reason="needs spconv, from the bench extra")
    monkeypatch.setattr(package.ops, "get_current_stream", lambda: 0)
    set_threads(1)
    return package


def crowded(shape=(4, 5, 6), rows=None):
    """Drawn with replacement, so sites with one to four rows lie beside one another."""
    grid = torch.tensor([2, *shape])
    indices = (torch.rand(rows or int(grid.prod()), len(grid)) * grid).int()
    counts = indices.unique(dim=0, return_counts=True)[1]
    assert {1, 2, 3} <= set(counts.tolist())
    features = torch.randn(len(indices), 4, dtype=torch.float64, requires_grad=True)
    return ours.SparseConvTensor(features, indices, shape, 2)


def assert_same_with_gradients(found, expected, leaves, other_leaves=None):
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, upstream),
        torch.autograd.grad(expected, other_leaves or leaves, upstream),
    )


def of_ones(layer):
    nn.init.ones_(layer.weight)
    return layer


def three_rows(values=(1.0, 10.0, 100.0)):
    indices = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 1, 1]]).int()
    return ours.SparseConvTensor(torch.tensor(values)[:, None], indices, [4, 4, 4], 2)


def values(x):
    return x.features.flatten().tolist()


@pytest.mark.interpreted
def test_known_answers_of_convolutions(backend):
    x = three_rows()
    assert values(of_ones(ours.SubMConv3d(1, 1, 3, bias=False))(x)) == [11, 111, 110]
    down = of_ones(ours.SparseConv3d(1, 1, 2, 2, bias=False, indice_key="down"))(x)
    assert (down.indices.tolist(), values(down)) == ([[0, 0, 0, 0], [0, 0, 0, 1]], [101, 10])
    back = of_ones(ours.SparseInverseConv3d(1, 1, 2, "down", bias=False))(down)
    assert values(back) == [101, 10, 101]
    assert torch.equal(back.indices, x.indices)


def test_known_answers_of_pools_and_sums(backend):
    x = three_rows()
    assert values(ours.SparseMaxPool3d(2)(x)) == [100, 10]
    assert values(ours.SparseMaxPool3d(2)(three_rows((3.0, -1.0, torch.nan)))) == [3, 0]
    assert values(ours.SparseAvgPool3d(2)(x)) == [50.5, 10]
    assert values(ours.SparseAvgPool3d(4)(x)) == [37]
    assert values(ours.pool.SparseMaxPool(3, subm=True)(x)) == [100] * 3
    assert values(ours.pool.SparseAvgPool(3, subm=True)(x)) == [37] * 3
    assert ours.SparseGlobalMaxPool()(x.minus()).tolist() == [[-1], [0]]
    assert ours.SparseGlobalAvgPool()(x).tolist() == [[37], [0]]
    assert values(ours.functional.sparse_add(x, x)) == [202, 20]


def test_dense_shows_the_last_row_and_gives_every_row_its_gradient():
    x = three_rows((torch.inf, 10.0, 100.0))
    x.features.requires_grad_()
    assert x.dense(False)[0, 1, 1].flatten().tolist() == [0, 100, 10, 0]
    (x.dense() * torch.arange(4)).sum().backward()
    assert x.features.grad.flatten().tolist() == [1, 2, 1]


def test_a_sum_that_merges_rows_drops_the_keys():
    x = ours.SubMConv3d(1, 1, 3, indice_key="a")(three_rows())
    assert ours.functional.sparse_add(x, x).indice_dict == {}


def window_pairs(layer, x):
    """(input row, output site, tap) of a regular or transposed layer."""
    for row, (sample, *cell) in enumerate(x.indices.tolist()):
        for number, tap in enumerate(itertools.product(*map(range, layer.kernel_size))):
            axes = list(zip(cell, tap, layer.stride, layer.padding, layer.dilation, strict=True))
            if layer.transposed:
                yield row, (sample, *(i * s - p + r * d for i, r, s, p, d in axes)), number
            else:
                yield row, (sample, *((i + p - r * d) / s for i, r, s, p, d in axes)), number


def pairs_between(layer, x, y):
    rows = {tuple(site): row for row, site in enumerate(y.indices.tolist())}
    return [(i, rows[site], tap) for i, site, tap in window_pairs(layer, x) if site in rows]


def submanifold_pairs(layer, x):
    sites = list(map(tuple, x.indices.tolist()))
    axes = zip(layer.kernel_size, layer.dilation, strict=True)
    offsets = list(
        itertools.product([0], *(range(-(k // 2) * d, k // 2 * d + 1, d) for k, d in axes))
    )
    centre = len(offsets) // 2
    for row, site in enumerate(sites):
        yield row, row, centre
        for tap in range(centre + 1, len(offsets)):
            neighbour = tuple(map(sum, zip(site, offsets[tap], strict=True)))
            if neighbour in sites:
                yield sites.index(neighbour), row, tap
                yield row, sites.index(neighbour), 2 * centre - tap


def assert_sums_pairs(layer, x, y, pairs):
    sources, targets, taps = torch.tensor(list(pairs)).T
    blocks = layer.weight.flatten(1, -2).unbind(1)
    weights = torch.stack([torch.block_diag(*each.chunk(layer.groups)) for each in blocks])
    terms = (weights[taps] @ x.features[sources, :, None])[..., 0]
    expected = layer.bias.expand(len(y.indices), -1).index_add(0, targets, terms)
    assert_same_with_gradients(y.features, expected, [x.features, *layer.parameters()])


@pytest.mark.usefixtures("backend")
class TestAgainstPairs:
    @pytest.mark.parametrize("shape", SHAPES, ids=len)
    @pytest.mark.parametrize(("kernel", "dilation", "groups"), [(3, 1, 1), (5, 1, 2), (3, 2, 4)])
    def test_submanifold(self, shape, kernel, dilation, groups):
        kind = getattr(ours, f"SubMConv{len(shape)}d")
        x, layer = crowded(shape), kind(4, 8, kernel, 1, 0, dilation, groups).double()
        assert_sums_pairs(layer, x, layer(x), submanifold_pairs(layer, x))

    def test_submanifold_windows_share_no_pairs(self, monkeypatch):
        monkeypatch.setattr(submanifold, "_LOOK_UPS_AT_ONCE", 100)
        x = crowded()
        for kernel, dilation in ((3, 1, 5), 1), ((3, 1, 5), (2, 1, 1)), ((5, 3, 1), 1):
            layer = ours.SubMConv3d(4, 3, kernel, dilation=dilation).double()
            assert_sums_pairs(layer, x, layer(x), submanifold_pairs(layer, x))

    def test_submanifold_without_neighbours(self):
        x, layer = crowded(), ours.SubMConv3d(4, 3, 3, dilation=6).double()
        assert_sums_pairs(layer, x, layer(x), submanifold_pairs(layer, x))

    @pytest.mark.parametrize("kind", [ours.SparseConv3d, ours.SparseConvTranspose3d])
    @pytest.mark.parametrize("geometry", [(2, 2, 0, 1), (3, 2, 1, 1), (2, 1, 0, 2)])
    def test_a_change_of_sites_and_its_inverse(self, kind, geometry):
        x, layer = crowded(), kind(4, 6, *geometry, indice_key="a").double()
        y = layer(x)
        pairs = pairs_between(layer, x, y)
        assert_sums_pairs(layer, x, y, pairs)
        y = y.replace_feature(y.features.detach().requires_grad_())
        inverse = ours.SparseInverseConv3d(6, 5, geometry[0], "a").double()
        back = inverse(y)
        assert torch.equal(back.indices, x.indices)
        assert_sums_pairs(inverse, y, back, [(o, i, tap) for i, o, tap in pairs])

    @pytest.mark.parametrize(
        ("kind", "reduce"), [(ours.SparseMaxPool3d, "amax"), (ours.SparseAvgPool3d, "mean")]
    )
    def test_pooling(self, kind, reduce):
        x, layer = crowded(), kind(3, 2, 1)
        y = layer(x).features
        sources, targets, _ = torch.tensor(pairs_between(layer, x, layer(x))).T
        index, rows = targets[:, None].expand(-1, 4), x.features[sources]
        expected = torch.zeros_like(y).scatter_reduce(
            0, index, rows, reduce, include_self=reduce == "amax"
        )
        assert_same_with_gradients(y, expected, [x.features])

    def test_global_pooling(self):
        x = crowded()
        for layer, reduce in (ours.SparseGlobalMaxPool, "amax"), (ours.SparseGlobalAvgPool, "mean"):
            samples = [x.features[x.indices[:, 0] == number] for number in range(2)]
            expected = torch.stack([getattr(each, reduce)(0) for each in samples])
            assert_same_with_gradients(layer()(x), expected, [x.features])


def small_u_net():
    return ours.SparseSequential(
        ours.SubMConv3d(4, 4, 3, indice_key="fine"),
        ours.SparseConv3d(4, 4, 2, 2, indice_key="down"),
        ours.SparseInverseConv3d(4, 4, 2, "down"),
        ours.SubMConv3d(4, 4, 3, indice_key="fine"),
        nn.ReLU(inplace=True),
    ).double()


def test_sites_first_seen_in_inference_mode_can_be_trained_on():
    x, network = crowded(), small_u_net()
    fresh = ours.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2)
    with torch.inference_mode():
        network(x)
    assert_same_with_gradients(network(x).features, network(fresh).features, [x.features])


def test_second_derivatives_and_torch_func():
    x, network = crowded((2, 2, 3)), small_u_net()

    def run(features):
        return network(x.replace_feature(features)).features

    found = torch.func.jacrev(run)(x.features)
    torch.testing.assert_close(found, torch.autograd.functional.jacobian(run, x.features))
    assert torch.autograd.gradgradcheck(lambda f: run(f).square(), x.features, fast_mode=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_finds_its_way_back_to_every_row(clone):
    network = small_u_net().requires_grad_(False)
    x = crowded()
    x = x.replace_feature(x.features.detach())
    y = clone(network[1](network[0](x)))
    assert torch.equal(network[3](network[2](y)).features.relu(), network(x).features)


def test_autocast():
    x, network = crowded(), small_u_net().float()
    x = x.replace_feature(x.features.float())
    with torch.autocast("cpu", torch.bfloat16):
        y = network(x).features
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), network(x).features, rtol=0, atol=0.02)


def test_many_bfloat16_rows_of_one_site_all_count():
    x = ours.SparseConvTensor(torch.ones(512, 1).bfloat16(), torch.zeros(512, 2).int(), [1], 1)
    assert values(ours.functional.sparse_add(x)) == [512]


def test_repeats_that_an_edit_makes_or_removes_are_seen():
    x, layer = three_rows(), of_ones(ours.SubMConv3d(1, 1, 3, bias=False))
    for last, expected in (1, [11, 111, 110]), (0, [111, 11, 101]), (2, [11, 11, 100]):
        x.indices[2, 3] = last
        assert values(layer(x)) == expected


def test_the_largest_grid():
    x, layer = three_rows(), of_ones(ours.SubMConv3d(1, 1, 3, bias=False))
    x.spatial_shape = [2**20] * 3
    assert values(layer(x)) == [11, 111, 110]
    x.batch_size = 4
    with pytest.raises(ValueError, match=r"indices has 1 repeated rows.*at most 2\^62"):
        layer(x)


def layer_of(spconv, rank, kind, *arguments, **named):
    return getattr(spconv, f"{kind}{rank}d")(*arguments, **named)


CHAINS = {
    "submanifold": [("SubMConv", 4, 5, 3)],
    "submanifold 5": [("SubMConv", 4, 5, 5)],
    "dilated": [("SubMConv", 4, 5, 3, 1, 0, 2)],
    "pointwise": [("SubMConv", 4, 5, 1), ("SparseConv", 5, 3, 1)],
    "strided": [("SparseConv", 4, 5, 3, 2, 1)],
    "strided 1": [("SparseConv", 4, 5, 1, 2)],
    "transposed": [("SparseConvTranspose", 4, 5, 3, 2, 1)],
    "max pool": [("SparseMaxPool", 3, 2, 1)],
    "inverse": [("SparseConv", 4, 5, 2, 2), ("SparseInverseConv", 5, 3, 2)],
    "inverse of transposed": [("SparseConvTranspose", 4, 5, 3, 2), ("SparseInverseConv", 5, 3, 3)],
    "inverse of pool": [("SparseMaxPool", 2), ("SparseInverseConv", 4, 3, 2)],
}


def as_theirs(theirs, x):
    return theirs.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)


def assert_same_rows(found, expected, *leaves):
    """In the same order wherever that is defined."""
    assert found.features.shape == expected.features.shape
    if torch.equal(found.indices, expected.indices):
        assert_same_with_gradients(found.features, expected.features, *leaves)
    else:
        assert torch.equal(found.indices, expected.indices.unique(dim=0))
        assert_same_with_gradients(found.dense(), expected.dense(), *leaves)


@pytest.mark.parametrize("shape", SHAPES, ids=len)
@pytest.mark.parametrize("chain", CHAINS)
def test_layers_against_spconv(theirs, chain, shape):
    network, original = (
        spconv.SparseSequential(
            *(layer_of(spconv, len(shape), *each, indice_key="a") for each in CHAINS[chain])
        ).double()
        for spconv in (ours, theirs)
    )
    network.load_state_dict(original.state_dict())
    x = crowded(shape)
    leaves = ([x.features, *each.parameters()] for each in (network, original))
    assert_same_rows(network(x), original(as_theirs(theirs, x)), *leaves)


@pytest.mark.parametrize("channels_first", [True, False])
def test_dense_against_spconv(theirs, channels_first):
    x = crowded()
    found, expected = (each.dense(channels_first) for each in (x, as_theirs(theirs, x)))
    assert_same_with_gradients(found, expected, [x.features])


def test_sparse_add_against_spconv(theirs):
    a, b = crowded(), crowded(rows=150)
    found = ours.functional.sparse_add(a, b)
    expected = theirs.functional.sparse_add(as_theirs(theirs, a), as_theirs(theirs, b))
    assert_same_rows(found, expected, [a.features, b.features])


class Residual(nn.Module):
    def __init__(self, spconv, inputs, outputs, key):
        super().__init__()
        self.body = spconv.SparseSequential(
            spconv.SubMConv3d(inputs, outputs, 3, padding=1, bias=False, indice_key=key),
            nn.BatchNorm1d(outputs),
            nn.ReLU(),
            spconv.SubMConv3d(outputs, outputs, 3, padding=1, bias=False, indice_key=key),
            nn.BatchNorm1d(outputs),
        )
        self.projection = spconv.Identity()
        if inputs != outputs:
            self.projection = spconv.SubMConv3d(inputs, outputs, 1, bias=False)

    def forward(self, x):
        y = self.body(x)
        return y.replace_feature((y.features + self.projection(x).features).relu())


class SegmentingUNet(nn.Module):
    """In the manner of Pointcept's SpUNet."""

    def __init__(self, spconv, widths=(8, 12, 16)):
        super().__init__()

        def normed(kind, inputs, outputs, *geometry, key):
            layer = kind(inputs, outputs, *geometry, bias=False, indice_key=key)
            return spconv.SparseSequential(layer, nn.BatchNorm1d(outputs), nn.ReLU())

        self.stem = normed(spconv.SubMConv3d, 4, widths[0], 5, 1, 1, key="stem")
        self.levels = nn.ModuleList()
        for n, (fine, coarse) in enumerate(itertools.pairwise(widths)):
            down = normed(spconv.SparseConv3d, fine, coarse, 2, 2, key=f"down{n}")
            up = normed(spconv.SparseInverseConv3d, coarse, fine, 2, key=f"down{n}")
            encode = Residual(spconv, coarse, coarse, f"subm{n + 1}")
            decode = Residual(spconv, 2 * fine, fine, f"subm{n}")
            self.levels.append(nn.ModuleList([down, encode, up, decode]))
        self.classes = spconv.SubMConv3d(widths[0], 5, 1, padding=1)

    def forward(self, x):
        x, skips = self.stem(x), []
        for down, encode, _, _ in self.levels:
            skips.append(x)
            x = encode(down(x))
        for _, _, up, decode in reversed(self.levels):
            x = up(x)
            x = decode(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
        return self.classes(x).features


def test_training_on_two_merged_scenes_against_spconv(theirs, backend):
    scenes = [(torch.rand(2, 12, 12, 8) < 0.2).nonzero().int() for _ in range(2)]
    indices = torch.cat(scenes)
    assert len(indices) - len(indices.unique(dim=0)) > 50
    arguments = torch.randn(len(indices), 4).double(), indices, [107, 107, 103], 2
    labels = torch.randint(5, (len(indices),))
    network, original = SegmentingUNet(ours).double(), SegmentingUNet(theirs).double()
    network.load_state_dict(original.state_dict())
    for model, spconv in (network, ours), (original, theirs):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(spconv.SparseConvTensor(*arguments)), labels).backward()
            optimizer.step()
    torch.testing.assert_close(network.state_dict(), original.state_dict())
