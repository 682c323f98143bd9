"""Programs in the manner of MinkowskiEngine's users, on the drop-in and on a plain reference."""

import sys

import pytest
import torch
from torch import nn

import skimconv as sc
from compat import plain_minkowski
from skimconv.compat import minkowski
from support.process import run_python


def scattered(count=160, reach=5):
    """Two samples around the origin, in no order."""
    coords = torch.cat([torch.randint(2, (count, 1)), torch.randint(-reach, reach, (count, 3))], 1)
    coords = coords.unique(dim=0)
    return coords[torch.randperm(len(coords))].int()


def in_order(x):
    """The two libraries order the rows of new sites differently."""
    sites, places = x.C.long().unique(dim=0, return_inverse=True)
    return [sites, x.F[places.argsort()]]


class Program(nn.Module):
    """Holds its library by name, because `optimize` copies a model."""

    def __init__(self, me):
        super().__init__()
        self.library = me.__name__

    @property
    def me(self):
        return sys.modules[self.library]


class MinkUNet(Program):
    def __init__(self, me):
        super().__init__(me)
        blocks = me.modules.resnet_block

        def unit(kind, *arguments):
            layer, norm = kind(*arguments, dimension=3), me.MinkowskiBatchNorm(arguments[1])
            return nn.Sequential(layer, norm, me.MinkowskiReLU(inplace=True))

        def stage(block, inputs, width, stride=1):
            shortcut = unit(me.MinkowskiConvolution, inputs, width * block.expansion, 1, stride)[:2]
            first = block(inputs, width, stride, downsample=shortcut, dimension=3)
            return nn.Sequential(first, block(width * block.expansion, width, dimension=3))

        down, up = me.MinkowskiConvolution, me.MinkowskiConvolutionTranspose
        self.stem = unit(down, 3, 4, 5)
        self.down1 = nn.Sequential(unit(down, 4, 4, 2, 2), stage(blocks.BasicBlock, 4, 6))
        self.down2 = stage(blocks.Bottleneck, 6, 2, stride=2)
        self.up1, self.merge1 = unit(up, 8, 5, 2, 2), stage(blocks.BasicBlock, 11, 5)
        self.up0, self.merge0 = unit(up, 5, 3, 2, 2), stage(blocks.BasicBlock, 7, 4)
        self.final = down(4, 5, 1, bias=True, dimension=3)

    def forward(self, features, coords):
        fine = self.stem(self.me.SparseTensor(features, coords))
        middle = self.down1(fine)
        y = self.merge1(self.me.cat(self.up1(self.down2(middle)), middle))
        y = self.final(self.merge0(self.me.cat(self.up0(y), fine)))
        return [y.C.long(), y.F]


class Fcgf(Program):
    def __init__(self, me):
        super().__init__(me)
        down, up = me.MinkowskiConvolution, me.MinkowskiConvolutionTranspose
        layers = [(down, 3, 4, 5, 1), (down, 4, 6, 3, 2), (down, 6, 8, 3, 2)]
        layers += [(up, 8, 5, 3, 2), (up, 11, 4, 3, 2)]
        self.convs = nn.ModuleList(kind(*rest, dimension=3) for kind, *rest in layers)
        self.norms = nn.ModuleList(me.MinkowskiBatchNorm(row[2], momentum=0.05) for row in layers)
        self.blocks = nn.ModuleList(
            nn.Sequential(down(width, width, 3, dimension=3), me.MinkowskiInstanceNorm(width, 3))
            for _, _, width, _, _ in layers
        )
        self.final = down(8, 6, 1, bias=True, dimension=3)

    def forward(self, features, coords):
        x, skips = self.me.SparseTensor(features, coords), []
        for at, conv in enumerate(self.convs):
            shortcut = self.norms[at](conv(x))
            x = self.blocks[at](shortcut)
            x += shortcut
            x = self.me.MinkowskiFunctional.relu(x)
            if at < 2:
                skips.append(x)
            elif at > 2:
                x = self.me.cat(x, skips.pop())
        x = self.final(x)
        y = self.me.SparseTensor(
            x.F / x.F.norm(dim=1, keepdim=True),
            coordinate_map_key=x.coordinate_map_key,
            coordinate_manager=x.coordinate_manager,
        )
        return [y.C.long(), y.F]


class Completion(Program):
    """Grows sites, adds the encoder's, and prunes those that it scores low."""

    def __init__(self, me):
        super().__init__(me)
        self.prune = me.MinkowskiPruning()
        conv, grow = me.MinkowskiConvolution, me.MinkowskiGenerativeConvolutionTranspose
        self.encoder = nn.ModuleList(conv(inputs, 4, 2, 2, dimension=3) for inputs in (3, 4, 4))
        self.decoder = nn.ModuleList(
            nn.Sequential(
                grow(4, 4, size, 2, dimension=3),
                me.MinkowskiBatchNorm(4),
                me.MinkowskiELU(),
                conv(4, 4, 3, dimension=3),
            )
            for size in (4, 2)
        )
        self.scores = nn.ModuleList(conv(4, 1, 1, bias=True, dimension=3) for _ in range(2))

    def forward(self, features, coords):
        levels, results = [self.me.SparseTensor(features, coords)], []
        for layer in self.encoder:
            levels.append(layer(levels[-1]))
        x = levels.pop()
        for layer, score in zip(self.decoder, self.scores, strict=True):
            x = layer(x) + levels.pop()
            scores = score(x)
            x = self.prune(x, (scores.F.quantile(0.9) < scores.F).squeeze())
            results += in_order(scores)
        return results + in_order(x)


class Fcmae(Program):
    """ConvNeXt-V2's encoder, on the visible part of a dense map."""

    def __init__(self, me):
        super().__init__(me)
        self.downsample = me.MinkowskiConvolution(3, 5, 2, 2, bias=True, dimension=2)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                me.MinkowskiDepthwiseConvolution(width, kernel_size=7, bias=True, dimension=2),
                me.MinkowskiLinear(width, 8),
                me.MinkowskiGELU(),
                me.MinkowskiLinear(8, width),
            )
            for width in (3, 5)
        )

    def forward(self, images, is_visible):
        x = self.me.to_sparse(images * is_visible)
        x = self.downsample(x + self.blocks[0](x))
        return [(x + self.blocks[1](x)).dense()[0]]


def inputs_of(program):
    if program is Fcmae:
        is_visible = (torch.rand(2, 1, 3, 4) < 0.5).repeat_interleave(4, 2).repeat_interleave(4, 3)
        return torch.randn(2, 3, 12, 16, dtype=torch.float64), is_visible
    coords = scattered()
    return torch.randn(len(coords), 3, dtype=torch.float64), coords


def twins(program):
    """The second loads the first's checkpoint, so keys and shapes must agree."""
    plain, ours = program(plain_minkowski).double(), program(minkowski).double()
    for name, parameter in plain.named_parameters():
        nn.init.normal_(parameter, float(name.endswith("weight") and parameter.ndim == 1), 0.3)
    ours.load_state_dict(plain.state_dict())
    return plain, ours


def step(model, features, where):
    features = features.clone().requires_grad_()
    results = model(features, where)
    sum(each.sin().sum() for each in results if each.is_floating_point()).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return results, features.grad, gradients, model.state_dict()


PROGRAMS = [MinkUNet, Fcgf, Completion, Fcmae]


@pytest.mark.parametrize("program", PROGRAMS)
def test_training_step(program):
    (plain, ours), inputs = twins(program), inputs_of(program)
    expected = step(plain, *inputs)
    assert all(gradient.abs().max() > 1e-3 for gradient in expected[2].values())
    torch.testing.assert_close(step(ours, *inputs), expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_inference_as_written_and_under_optimize(program):
    plain, ours = (each.eval() for each in twins(program))
    fast = sc.optimize(ours)
    for _ in range(2):
        inputs = inputs_of(program)
        with torch.no_grad():
            expected = plain(*inputs)
            torch.testing.assert_close(ours(*inputs), expected)
        torch.testing.assert_close(fast(*inputs), expected)


def test_install():
    run_python("""
        import importlib.util
        import sys
        import types

        import pytest
        import skimconv.compat.minkowski as ours

        assert "MinkowskiEngine" not in sys.modules
        sys.modules["MinkowskiEngine"] = types.ModuleType("MinkowskiEngine")
        with pytest.raises(RuntimeError, match="already imported"):
            ours.install()
        del sys.modules["MinkowskiEngine"]
        ours.install()
        ours.install()

        import MinkowskiEngine as ME
        import MinkowskiEngine.MinkowskiFunctional as MEF
        from MinkowskiEngine import MinkowskiDepthwiseConvolution, SparseTensor
        from MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck
        from MinkowskiEngine.utils import sparse_quantize
        from MinkowskiOps import to_sparse
        import MinkowskiFunctional
        from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
        from MinkowskiEngine.MinkowskiNonlinearity import MinkowskiNonlinearityBase
        from MinkowskiSparseTensor import SparseTensorQuantizationMode

        assert MinkowskiFunctional is MEF and isinstance(MinkowskiConvolution, type)
        assert ME.MinkowskiConvolution is MinkowskiConvolution
        assert importlib.util.find_spec("MinkowskiEngine") and ME.__version__ == "0.5.4"
        assert SparseTensor is ours.SparseTensor and MEF is ours.MinkowskiFunctional
        assert BasicBlock is ours.modules.resnet_block.BasicBlock
        assert to_sparse is ours.to_sparse and sparse_quantize is ours.utils.sparse_quantize
    """)
