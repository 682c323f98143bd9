"""Programs in the manner of spconv's users, each in a process of its own, and the example."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from support.process import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "second_backbone.py"


def test_a_detector_in_the_manner_of_openpcdet_and_mmdetection3d():
    run_python("""
        import importlib.util
        import skimconv.compat.spconv

        skimconv.compat.spconv.install()
        skimconv.compat.spconv.install()
        assert importlib.util.find_spec("spconv")

        import cumm.tensorview as tv
        import numpy as np
        import spconv
        import torch
        from torch import nn

        assert float(spconv.__version__[2:]) >= 2.2 and spconv.__version__ >= "2.0.0"
        spconv.constants.SPCONV_USE_DIRECT_TABLE = False
        import spconv.pytorch as spconv
        from spconv.core import ConvAlgo
        from spconv.pytorch import SparseModule, SubMConv4d
        from spconv.pytorch.utils import PointToVoxel
        try:
            from spconv.utils import VoxelGeneratorV2 as Generator
        except ImportError:
            from spconv.utils import Point2VoxelCPU3d as Generator

        generator = Generator(
            vsize_xyz=[0.5, 0.5, 0.25],
            coors_range_xyz=np.array([0, -4, -1, 8, 4, 1], np.float32),
            num_point_features=4,
            max_num_points_per_voxel=5,
            max_num_voxels=300,
        )
        points = np.random.default_rng(0).uniform(-1, 4, (2000, 4)).astype(np.float32)
        voxels, cells, counts = (t.numpy() for t in generator.point_to_voxel(tv.from_numpy(points)))
        assert voxels.shape == (300, 5, 4)

        class Block(spconv.SparseModule):
            def __init__(self):
                super().__init__()
                self.conv = spconv.SubMConv3d(8, 8, 3, indice_key="res", algo=ConvAlgo.Native)

            def forward(self, x):
                y = self.conv(x)
                assert "replace_feature" in y.__dir__()
                return y.replace_feature((y.features + x.features).relu())

        model = spconv.SparseSequential()
        model.add_module("stem", spconv.SubMConv3d(4, 8, 3, padding=1, indice_key="res"))
        model.add_module("body", spconv.SparseSequential(nn.BatchNorm1d(8), Block()))
        model.add_module("out", spconv.SparseConv3d(8, 16, (3, 1, 1), stride=(2, 1, 1)))
        x = spconv.SparseConvTensor(
            features=torch.from_numpy(voxels.sum(1) / counts[:, None]).float(),
            indices=torch.from_numpy(np.pad(cells, ((0, 0), (1, 0)))).int(),
            spatial_shape=np.array([16, 16, 8])[::-1] + [1, 0, 0],
            batch_size=1,
        )
        model(x).dense().view(1, 64, 16, 16).square().sum().backward()
        assert all(parameter.grad.any() for parameter in model.parameters())

        loaded, load = [], nn.Module._load_from_state_dict
        SparseModule._version = 2
        SparseModule._load_from_state_dict = lambda m, *rest: loaded.append(m) or load(m, *rest)
        model.load_state_dict(model.state_dict())
        assert sum(isinstance(m, spconv.conv.SparseConvolution) for m in loaded) == 3
    """)


def test_a_u_net_in_the_manner_of_pointcept():
    run_python("""
        import skimconv.compat.spconv

        skimconv.compat.spconv.install()
        import spconv.pytorch as spconv
        import torch
        from torch import nn

        torch.manual_seed(0)
        net = nn.ModuleDict(dict(
            stem=spconv.SubMConv3d(3, 8, kernel_size=5, padding=1, bias=False, indice_key="stem"),
            encode=spconv.SubMConv3d(8, 8, 3, indice_key="subm1"),
            down=spconv.SparseConv3d(8, 16, kernel_size=2, stride=2, indice_key="spconv1"),
            up=spconv.SparseInverseConv3d(16, 8, kernel_size=2, indice_key="spconv1"),
            decode=spconv.SparseSequential(
                spconv.SubMConv3d(16, 8, 3, indice_key="subm1"), spconv.Identity(), nn.ReLU()
            ),
            final=spconv.SubMConv3d(8, 5, kernel_size=1, padding=1),
        ))
        assert all(map(spconv.modules.is_spconv_module, net.values()))
        for module in net.modules():
            if isinstance(module, spconv.SubMConv3d):
                nn.init.trunc_normal_(module.weight, std=0.2)

        for side in 6, 9:
            indices = (torch.rand(2, side, side, side) < 0.3).nonzero().int()
            shape = (indices[:, 1:].max(0).values + 96).tolist()
            x = spconv.SparseConvTensor(torch.randn(len(indices), 3), indices, shape, 2)
            skip = net.encode(net.stem(x))
            y = net.up(net.down(skip))
            assert torch.equal(y.indices, indices)
            y = net.decode(y.replace_feature(torch.cat([y.features, skip.features], 1)))
            net.final(y).features.square().sum().backward()
            assert all(parameter.grad.any() for parameter in net.parameters())
            means = torch.stack([y.features[indices[:, 0] == b].mean(0) for b in range(2)])
            assert net.final(y.replace_feature(means)).features.shape == (2, 5)
    """)


def test_install_refuses_to_mix_with_an_imported_spconv(monkeypatch):
    from skimconv.compat.spconv import aliases

    monkeypatch.setitem(aliases.sys.modules, "spconv", np)
    with pytest.raises(RuntimeError, match="already imported"):
        aliases.install()


def test_the_example_learns_on_a_drawn_scan(tmp_path, capsys):
    rng = np.random.default_rng(0)
    ground = rng.uniform((5, -2, -1.7, 0), (9, 2, -1.65, 1), (600, 4))
    wall = rng.uniform((9, -2, -1.7, 0), (9.05, 0, 0.5, 1), (600, 4))
    np.concatenate([ground, wall]).astype("<f4").tofile(tmp_path / "scan.bin")
    example = runpy.run_path(str(EXAMPLE))
    assert sum(p.numel() for p in example["backbone"]().parameters()) == 710_592 + 1_280
    losses = example["main"]([str(tmp_path / "scan.bin"), "--steps", "6"])
    assert losses[-1] < losses[0] / 2
    assert "[1, 256, 200, 176]" in capsys.readouterr().out

    (tmp_path / "cut.bin").write_bytes(bytes(21))
    with pytest.raises(SystemExit):
        example["main"]([str(tmp_path / "cut.bin")])
    assert "21 bytes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "columns", "said"), [("a.pcd.bin", 5, None), ("a.bin", 3, 3), ("a.pcd.bin", 4, 4)]
)
def test_the_example_reads_other_columns(tmp_path, name, columns, said):
    points = np.random.default_rng(0).uniform((5, -2, -2, 0, 0), (9, 2, 0, 1, 32), (60, 5))
    points[:, :4].astype("<f4").tofile(tmp_path / "kitti.bin")
    points[:, :columns].astype("<f4").tofile(tmp_path / name)
    read = runpy.run_path(str(EXAMPLE))["read_voxels"]
    found, expected = read(tmp_path / name, said), read(tmp_path / "kitti.bin")
    assert found.indices.equal(expected.indices)
    assert found.features[:, :columns].equal(expected.features[:, :columns])
