"""Native models under `torch.compile`, `torch.export` and `FlopCounterMode`."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import skimconv as sc
from sparse import network
from sparse.checks import random_sparse

GRID, BATCH = (8, 7, 8), 2
OPS = torch.ops.skimconv
IS_OLD = torch.__version__ < "2.9"


class OnCoordinates(nn.Module):
    def __init__(self, body, batch_size=BATCH):
        super().__init__()
        self.body, self.batch_size = body, batch_size

    def forward(self, features, coords):
        y = self.body(sc.SparseTensor(features, coords, GRID, self.batch_size))
        return y.features, y.coords, sc.global_pool(y, "max"), y.to_dense()


class Varied(nn.Module):
    """Unions of different sites, pruned weights, gates, norms over samples and chosen rows."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm = sc.nn.Conv3d(2, 4, 3, padding=1), nn.GroupNorm(2, 4)
        narrow = sc.nn.Conv3d(2, 4, (1, 1, 3), padding="same")
        narrow.weight.data[::2, 0] = 0
        self.narrow = sc.nn.PrunedConv.from_dense(narrow)

    def forward(self, x):
        y = self.norm(self.narrow(x) + self.wide(x))
        y = F.gelu(y * y.broadcast(sc.global_pool(y))).at(x)
        return y.select(x.features[:, 0] > 0)


def u_net(norm=nn.BatchNorm1d):
    model = network.seeded_network(norm=norm)
    model.largest, model.average = sc.nn.MaxPool3d(3, 2, 1), sc.nn.AvgPool3d(3, 2, 1)
    return model


def cloud(share, seed):
    generator = torch.Generator().manual_seed(seed)
    coords = (torch.rand(BATCH, *GRID, generator=generator) < share).nonzero()
    coords = coords[torch.randperm(len(coords), generator=generator)]
    return torch.randn(len(coords), 2, generator=generator), coords


def with_gradients(run, model, inputs):
    features = inputs[0].clone().requires_grad_()
    results = run(features, inputs[1])
    loss = sum(y.square().sum() for y in results if y.is_floating_point())
    return results, torch.autograd.grad(loss, [features, *model.parameters()])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "compiler"), [(u_net, "aot_eager"), (Varied, "aot_eager"), (u_net, "inductor")]
)
def test_compiled_as_one_graph_for_all_clouds(make, compiler):
    if IS_OLD and compiler == "inductor":
        pytest.skip("this Inductor cannot slice gradients by sizes that the data gives")
    torch.compiler.reset()
    model = OnCoordinates(make().eval())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    options = {"capture_dynamic_output_shape_ops": True} if IS_OLD and make is Varied else {}
    for seed, share in enumerate((0.1, 0.2, 0.05)):
        stance = "fail_on_recompile" if seed else "default"
        with torch._dynamo.config.patch(options), torch.compiler.set_stance(stance):
            found = with_gradients(compiled, model, cloud(share, seed))
        assert_same(found, with_gradients(model, model, cloud(share, seed)))


def test_batch_norm_trains_in_one_graph():
    torch.compiler.reset()
    body = nn.Sequential(sc.nn.Conv3d(2, 4, 3, 2), nn.BatchNorm1d(4), sc.nn.Conv3d(4, 3, 2))
    model = OnCoordinates(body)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(*(with_gradients(run, model, cloud(0.1, 0)) for run in (compiled, model)))


def test_compiled_model_takes_and_gives_sparse_tensors():
    torch.compiler.reset()
    model, x = u_net(nn.LayerNorm), random_sparse(GRID, 2)
    found, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x)
    assert_same((found.features, found.coords), (expected.features, expected.coords))


@pytest.mark.parametrize("make", [u_net, Varied])
@pytest.mark.parametrize("strict", [False, True])
def test_exported_for_all_clouds(make, strict):
    if IS_OLD and strict:
        pytest.skip("this strict export cannot pass an object to a layer")
    model, rows, file = OnCoordinates(make()).eval(), torch.export.Dim("rows"), io.BytesIO()
    shapes = {0: rows}, {0: rows}
    exported = torch.export.export(model, cloud(0.1, 0), dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, file)
    loaded = torch.export.load(file).module()
    for seed, share in enumerate((0.3, 0.02, 0.0)):
        assert_same(loaded(*cloud(share, seed)), model(*cloud(share, seed)))
    features, coords = cloud(0.1, 0)
    for bad, message in (coords[1], "distinct"), (torch.tensor([0, 8, 0, 0]), "below"):
        with pytest.raises(ValueError, match=message):
            loaded(features, torch.cat([bad[None], coords[1:]]))


def test_row_wise_layers_take_a_number_of_rows_that_the_data_gives():
    layers = [nn.BatchNorm1d(4), nn.LayerNorm(4), nn.RMSNorm(4), nn.PReLU(4), nn.Linear(4, 8)]
    layers += [nn.GLU(1), nn.Dropout(), nn.ELU(), nn.Softplus(), nn.Softmax(1)]
    layers += [] if IS_OLD else [nn.LogSoftmax(1)]
    layers += [nn.Mish(), nn.LeakyReLU(inplace=True), sc.nn.InstanceNorm(4, affine=True)]
    layers += [nn.BatchNorm1d(4, affine=False), sc.nn.SyncBatchNorm(4), nn.SyncBatchNorm(4)]
    model = OnCoordinates(nn.Sequential(sc.nn.Conv3d(2, 4, 3, 2), *layers))
    model(*cloud(0.2, 1))
    rows = torch.export.Dim("rows")
    exported = torch.export.export(model.eval(), cloud(0.1, 0), dynamic_shapes=({0: rows},) * 2)
    for share in 0.2, 0.0:
        assert_same(exported.module()(*cloud(share, 2)), model(*cloud(share, 2)))


def test_what_no_graph_can_hold_says_what_to_do():
    model = OnCoordinates(u_net().eval(), batch_size=None)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"without batch_size.*pass it"):
        torch.export.export(model, cloud(0.1, 0))
    with pytest.raises(RuntimeError, match=r"without batch_size.*pass it"):
        torch.compile(model, fullgraph=True, backend="eager")(*cloud(0.1, 0))
    assert_same(torch.compile(model, backend="eager")(*cloud(0.1, 0)), model(*cloud(0.1, 0)))


def test_export_refuses_sparse_tensors_at_its_ends():
    class Returning(nn.Module):
        def forward(self, features, coords):
            return sc.SparseTensor(features, coords, GRID, BATCH)

    with pytest.raises(RuntimeError, match="features and coords"):
        torch.export.export(Returning(), cloud(0.1, 0))


def test_flops_are_those_of_the_pairs(backend):
    x, layer = random_sparse((9, 8), 6), sc.nn.SubmanifoldConv2d(6, 4, 3, groups=2)
    x = x.with_features(x.features.requires_grad_())
    marks = x.with_features(torch.ones_like(x.features[:, :1])).to_dense()
    pairs = int((F.conv2d(marks, marks.new_ones(1, 1, 3, 3), padding=1) * marks).sum())
    expected = torch.autograd.grad(layer(x).features.sum(), [x.features, layer.weight])
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
        assert counter.get_total_flops() == 2 * pairs * 3 * 4
        y.features.sum().backward()
    assert counter.get_total_flops() == 3 * 2 * pairs * 3 * 4
    torch.testing.assert_close((x.features.grad, layer.weight.grad), expected)


def line_window():
    """Kernel 3 with padding 1 on a line of 9 cells."""
    return torch.tensor([4, 0, 5, 3]), torch.tensor([1, 4, 7]), 1, [9, 9, 3, 1, 1, 1], False


def test_operators_are_registered_rightly():
    x, weight = (torch.randn(*s).double().requires_grad_() for s in ((4, 2), (5, 2, 3)))
    rest = None, *line_window(), [5, 2, 3], 1
    torch.library.opcheck(OPS.sparse_conv, (x, weight, None, *rest))
    torch.library.opcheck(OPS.sparse_sum_pool, (x, *line_window()))
    torch.library.opcheck(OPS.sparse_max_pool, (x, *line_window()))
    torch.autograd.gradgradcheck(lambda x, w: OPS.sparse_conv(x, w, None, *rest), (x, weight))
    torch.autograd.gradcheck(lambda x: OPS.sparse_max_pool(x, *line_window())[0], (x,))


@pytest.mark.parametrize(
    ("number", "bad"),
    [
        (0, torch.tensor([4, 0, 5, 9])),
        (0, torch.tensor([4, 0, 5, -1])),
        (0, torch.tensor([4, 0, 5, 5])),
        (0, torch.tensor([4, 0, 5])),
        (1, torch.tensor([1.0])),
        (2, -1),
        (3, [9, 9, 3, 0, 1, 1]),
        (3, [0, 9, 3, 1, 1, 1]),
        (3, [9, 9, 3]),
    ],
)
def test_operators_check_their_windows(number, bad):
    window = [*line_window()]
    window[number] = bad
    with pytest.raises((ValueError, TypeError)):
        OPS.sparse_sum_pool(torch.ones(4, 2), *window)


def test_keys_that_change_in_place_get_new_maps():
    source, *rest = line_window()
    assert OPS.sparse_sum_pool(torch.ones(4, 1), source, *rest).tolist() == [[1], [3], [0]]
    source.data[0] = 8
    assert OPS.sparse_sum_pool(torch.ones(4, 1), source, *rest).tolist() == [[1], [2], [1]]
