"""Against the spconv package itself, on one thread: on more, its CPU build races."""

import inspect
from operator import attrgetter

import pytest
import torch
from torch import nn

from skimconv.compat import spconv as ours

theirs = pytest.importorskip("spconv.pytorch", reason="needs spconv, from the bench extra")
# Raised by spconv's own dense().
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence:UserWarning")


def u_net(spconv, rank):
    def layer(kind, *arguments, **named):
        return getattr(spconv, f"{kind}{rank}d")(*arguments, **named)

    return spconv.SparseSequential(
        layer("SubMConv", 3, 8, 3, stride=2, indice_key="fine"),
        nn.BatchNorm1d(8),
        layer("SparseConv", 8, 6, 3, 2, 1, indice_key="down", record_voxel_count=True),
        layer("SubMConv", 6, 5, 1, padding=1),
        layer("SparseMaxPool", 2, 1, indice_key="pool"),
        layer("SparseConvTranspose", 5, 4, 2, 2, dilation=2, indice_key="up"),
        layer("SubMConv", 4, 4, 3, dilation=2),
        layer("SparseInverseConv", 4, 6, 2, "up"),
        layer("SparseInverseConv", 6, 7, 2, "pool"),
        layer("SparseInverseConv", 7, 8, 3, "down"),
        layer("SubMConv", 8, 8, 3, indice_key="fine"),
        layer("SparseConv", 8, 5, 1),
        layer("SparseConv", 5, 3, 1, stride=2),
        spconv.ToDense(),
    )


@pytest.mark.parametrize("shape", [(40,), (12, 15), (8, 9, 10), (5, 6, 5, 6)], ids=len)
def test_a_checkpoint_gives_the_same_results(shape, backend, set_threads):
    set_threads(1)
    original, network = u_net(theirs, len(shape)), u_net(ours, len(shape))
    network.load_state_dict(original.state_dict())
    indices = (torch.rand(2, *shape) < 0.3).nonzero().int()
    arguments = torch.randn(len(indices), 3), indices[torch.randperm(len(indices))], shape, 2
    expected = original(theirs.SparseConvTensor(*arguments))
    torch.testing.assert_close(network(ours.SparseConvTensor(*arguments)), expected)
    torch.testing.assert_close(network.state_dict(), original.state_dict())


def test_public_classes_take_the_same_arguments():
    names = [name for name in dir(theirs) if name.startswith(("Sparse", "SubM"))]
    assert len(names) > 25
    for name in *names, "pool.SparseMaxPool", "pool.SparseAvgPool", "modules.SparseSyncBatchNorm":
        constructors = (attrgetter(name)(package).__init__ for package in (theirs, ours))
        expected, found = (inspect.signature(each).parameters for each in constructors)
        assert list(found)[: len(expected)] == list(expected), name


@pytest.mark.parametrize("most_voxels", [500, 100_000])
def test_voxels_are_the_same_to_the_bit(most_voxels):
    from spconv.pytorch.utils import PointToVoxel

    # Multiples of the voxel size lie on borders, where only the same rounding finds the same cell.
    points = torch.randint(-5, 30, (20_000, 4)) * torch.tensor([0.05, 0.05, 0.1, 1])
    settings = [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 4, most_voxels, 2
    original, generator = PointToVoxel(*settings), ours.utils.PointToVoxel(*settings)
    for name in "grid_size", "vsize", "coors_range":
        assert getattr(generator, name) == getattr(original, name)
    found, expected = (each.generate_voxel_with_id(points) for each in (generator, original))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
