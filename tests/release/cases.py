"""The objects that a release stores, and how each is used.

Stored results came from `use`, so a case never changes once it is released: add another.
"""

# ruff: noqa: E731 - cases are made of small functions

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

import skimconv as sc
from skimconv.compat import sbnet, spconv
from skimconv.compat.spconv import tensorview

SIDE, CHANNELS = 4, 2


class Case(NamedTuple):
    build: Callable  # () -> the object
    inputs: Callable = tuple  # () -> plain tensors
    use: Callable = lambda subject, *inputs: subject(*inputs)
    restore: Callable | None = None  # (state dict) -> the object, if `load_state_dict` is not all


def image(rank=2, channels=CHANNELS, side=SIDE):
    return (torch.randn(1, channels, *[side] * rank),)


def sites(rank=2):
    """Features, and coordinates that are in no order."""
    coords = torch.ones(2, *[SIDE] * rank).nonzero()
    coords = coords[torch.randperm(len(coords))[: 3 + 3 * rank]]
    return torch.randn(len(coords), CHANNELS), coords.int()


def native(features, coords):
    return sc.SparseTensor(features, coords, [SIDE] * (coords.shape[1] - 1), 2)


def drop_in(features, coords):
    return spconv.SparseConvTensor(features, coords, [SIDE] * (coords.shape[1] - 1), 2)


def on_native(layer, *sparse):
    return layer(native(*sparse))


def on_drop_in(layer, *sparse):
    return layer(drop_in(*sparse))


def pruned(layer, amount=0.75):
    return prune.l1_unstructured(layer, "weight", amount)


def used(norm):
    """With statistics and weights that differ from a new layer's."""
    for tensor in norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data:
        tensor.uniform_(0.5, 1.5)
    return norm


def _layers():
    settings = {
        "Conv": (CHANNELS, 3, 2, 2, 1),
        "ConvTranspose": (CHANNELS, 1, 2, 1, 1),
        "SubmanifoldConv": (CHANNELS, 2, 3),
        "MaxPool": (3, 2, 1),
        "AvgPool": (3, 2, 1),
    }
    for family, arguments in settings.items():
        for suffix, rank in ("", 2), ("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4):
            named = {} if suffix else {"ndim": rank}
            build = partial(getattr(sc.nn, family + suffix), *arguments, **named)
            if family == "SubmanifoldConv":
                yield family + suffix, Case(build, partial(sites, rank), on_native)
            else:
                yield family + suffix, Case(build, partial(image, rank))
    reflected = partial(nn.Conv2d, CHANNELS, 4, 3, padding=1, groups=2, padding_mode="reflect")
    for name, dense in {
        "PrunedConv": reflected,
        "PrunedConvTranspose": partial(nn.ConvTranspose2d, CHANNELS, 3, 3, 2, 1, 1),
        "PrunedLinear": partial(nn.Linear, SIDE, 6),
    }.items():
        yield name, Case(partial(_pruned_layer, name, dense), image)


def _pruned_layer(name, dense):
    return getattr(sc.nn, name).from_dense(pruned(dense()))


def network():
    return nn.Sequential(
        nn.Conv2d(CHANNELS, 4, 3, padding=1),
        used(nn.BatchNorm2d(4)),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.ConvTranspose2d(4, 2, 3, padding=1),
        nn.Linear(8, 8),
    ).eval()


def _pruned_network():
    model = network()
    pruned(model[0], 0.1)  # too little to be swapped, so it keeps PyTorch's hook
    for layer in model[4:]:
        pruned(layer)
    return model


def _converted():
    restore = lambda state: sc.convert(network(), state_dict=state)
    build = lambda: sc.convert(_pruned_network())
    yield "pruned", Case(build, partial(image, side=8), restore=restore)
    for family in "Conv", "ConvTranspose":
        for rank in 1, 2, 3:
            build = partial(_depthwise, getattr(nn, f"{family}{rank}d"))
            yield f"depthwise {family}{rank}d", Case(build, partial(image, rank))


def _depthwise(kind):
    return sc.convert(kind(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS))


def _frames():
    """A corner changes by far more than any threshold here, and all the rest by far less."""
    (first,) = image(side=8)
    second = first + 0.01
    second[..., :3, :3] += 2
    return first, second


def _call_each(wrapper, *frames):
    return [wrapper(frame) for frame in frames]


def _call_masked(wrapper, first, second):
    return wrapper(first), wrapper(second, mask=first[:, 0] > 0)


def _call_stream(stream, *frames):
    return _call_each(stream, *frames), stream.threshold, dict(stream.layer_thresholds)


def _after_calls(build, use):
    wrapper = build()
    use(wrapper, *_frames())
    return wrapper


def _loaded():
    with tempfile.TemporaryDirectory() as folder:
        wrapper = _after_calls(lambda: sc.optimize(_pruned_network()), _call_each)
        sc.save(wrapper, path := Path(folder, "model"))
        return sc.load(path)


def _from_onnx():
    from onnx_files.building import written

    body = "a = Conv(x, w) b = Relu(a) c = MaxPool<kernel_shape = [2, 2]>(b) y = Mul(c, gain)"
    with tempfile.TemporaryDirectory() as folder:
        return sc.load_onnx(written(Path(folder), body, w=(4, CHANNELS, 3, 3), gain=(4, 1, 1)))


def _wrappers():
    for name, (build, use) in {
        "optimize": (lambda: sc.optimize(_pruned_network()), _call_each),
        "optimize converted": (lambda: sc.optimize(sc.convert(_pruned_network())), _call_each),
        "load": (_loaded, _call_each),
        "load_onnx": (_from_onnx, _call_each),
        "Masked": (lambda: sc.Masked(network()), _call_masked),
        "Stream": (lambda: sc.Stream(network(), 0.25), _call_stream),
        # No change reaches this threshold, so rounding cannot decide what is held.
        "Stream with layer_thresholds": (
            lambda: sc.Stream(network(), 0.25, layer_thresholds={"4": 100.0}),
            _call_stream,
        ),
    }.items():
        yield name, Case(build, _frames, use)
        yield f"{name} after calls", Case(partial(_after_calls, build, use), _frames, use)
    yield "profile", Case(_report, use=lambda report: (report.to_json(), _fields(report.layers[0])))
    yield "profile layer", Case(lambda: _report().layers[0], use=_fields)


def _report():
    return sc.profile(sc.optimize(network()), *image(side=8), repeats=1)


def _fields(layer):
    return layer.name, layer.operations, layer.route, layer.multiply_adds, layer.seconds


def _weight():
    return sc.PrunedWeight.from_dense(torch.randn(3, CHANNELS, 3, 3).relu())


def _use_weight(weight, x):
    described = weight.values, weight.indices, tuple(weight.shape), weight.nnz, weight.density
    return described, weight.to_dense(), sc.conv(x, weight, padding=1)


def _use_sparse(x, weight):
    return x, x.unbind(), sc.conv(x, weight, padding=1, sites=x), sc.conv(x, weight, stride=2)


def _kernel():
    return (torch.randn(2, CHANNELS, 3, 3),)


def _warm(case):
    def build():
        subject = case.build()
        case.use(subject, *case.inputs())
        return subject

    return case._replace(build=build)


def _blocks():
    return sc.Blocks(torch.eye(8)[None], 2, 1, round_up=True)


def _use_blocks(blocks, x):
    stack = blocks.gather(x)
    return len(blocks), blocks.indices, blocks.size, blocks.halo, blocks.scatter(2 * stack, x)


def _operands():
    for name, case in {
        "PrunedWeight": Case(_weight, image, _use_weight),
        "SparseTensor": Case(lambda: native(*sites()), _kernel, _use_sparse),
        "Blocks": Case(_blocks, partial(image, side=8), _use_blocks),
    }.items():
        yield name, case
        yield f"{name} after use", _warm(case)


def _spconv_layers():
    for rank in 1, 2, 3, 4:
        families = {
            "SubMConv": (CHANNELS, 2, 3),
            "SparseConv": (CHANNELS, 2, 2, 2),
            "SparseConvTranspose": (CHANNELS, 1, 2),
            "SparseMaxPool": (2,),
        } | ({"SparseAvgPool": (2,)} if rank < 4 else {})
        for family, arguments in families.items():
            build = partial(getattr(spconv, f"{family}{rank}d"), *arguments)
            yield f"{family}{rank}d", Case(build, partial(sites, rank), on_drop_in)
        build = partial(getattr(spconv, f"SparseInverseConv{rank}d"), CHANNELS, 2, 2, "down")
        yield f"SparseInverseConv{rank}d", Case(build, partial(sites, rank), _undo_pooling)
    for name, build in {
        "SparseConvolution": lambda: spconv.conv.SparseConvolution(2, CHANNELS, 3, 1),
        "SparseBatchNorm": lambda: used(spconv.SparseBatchNorm(CHANNELS)).eval(),
        "SparseSequential": _backbone,
        "ConcatTable": lambda: spconv.ConcatTable().add(spconv.SparseReLU()).add(_backbone()),
    }.items():
        yield name, Case(build, sites, on_drop_in)
    for name in "Identity", "SparseIdentity", "SparseReLU", "ToDense", "RemoveGrid":
        yield name, Case(getattr(spconv, name), sites, on_drop_in)
    for name in "SparseGlobalAvgPool", "SparseGlobalMaxPool":
        yield name, Case(getattr(spconv, name), sites, on_drop_in)
    for name in "AddTable", "JoinTable", "AddTableMisaligned":
        yield name, Case(getattr(spconv.tables, name), sites, _merge)
    yield "SparseModule", Case(partial(spconv.SparseModule, "stem"), use=lambda module: module.name)


def _pooled(features, coords):
    pool = getattr(spconv, f"SparseMaxPool{coords.shape[1] - 1}d")(2, indice_key="down")
    return pool(drop_in(features, coords))


def _undo_pooling(layer, *sparse):
    return layer(_pooled(*sparse))


def _backbone():
    return spconv.SparseSequential(
        spconv.SubMConv2d(CHANNELS, 3, 3, indice_key="fine", algo=spconv.ConvAlgo.Native),
        used(nn.BatchNorm1d(3)),
        spconv.SparseConv2d(3, 3, 3, 2, 1, indice_key="down", record_voxel_count=True),
        spconv.SparseInverseConv2d(3, 2, 3, indice_key="down"),
    ).eval()


def _merge(table, features, coords):
    return table([drop_in(features, coords), drop_in(features.square(), coords)])


def _go_back_up(x, weight):
    layer = spconv.SparseInverseConv2d(CHANNELS, 2, 2, "down", bias=False)
    layer.load_state_dict({"weight": weight})
    return x, layer(x)


def _use_pair(pair):
    shapes = pair.spatial_shape, pair.out_spatial_shape
    return pair.indices, pair.out_indices, shapes, pair.ksize, pair.stride


def _points(rank):
    """At the centres of cells, where rounding cannot move them."""
    return (torch.randint(0, 3, (12, rank + 1)) + 0.5,)


def _voxelise(generator, points):
    results = generator.point_to_voxel(tensorview.from_numpy(points.numpy()))
    return [torch.from_numpy(each.numpy()) for each in results]


def _spconv_values():
    weight = lambda: (torch.randn(2, 2, 2, CHANNELS),)
    yield "SparseConvTensor", Case(lambda: drop_in(*sites()), use=lambda x: (x, x.dense()))
    yield "SparseConvTensor with keys", Case(lambda: _pooled(*sites()), weight, _go_back_up)
    yield "IndiceData", Case(lambda: _pooled(*sites()).find_indice_pair("down"), use=_use_pair)
    yield "ConvAlgo", Case(lambda: spconv.ConvAlgo.MaskImplicitGemm, use=lambda algo: algo.name)
    array = lambda: tensorview.from_numpy(torch.randn(3, 2).numpy())
    yield "tensorview", Case(array, use=lambda view: torch.from_numpy(view.numpy()))
    for rank in 1, 2, 3, 4:
        settings = [1.0] * rank, [0] * rank + [3] * rank, rank + 1, 8, 2
        build = partial(getattr(spconv.utils, f"Point2VoxelCPU{rank}d"), *settings)
        yield f"Point2VoxelCPU{rank}d", Case(build, partial(_points, rank), _voxelise)
    yield "PointToVoxel", Case(partial(spconv.utils.PointToVoxel, *settings), partial(_points, 4))


_BOTTLENECK = [[1, 1, 4, 2], [3, 3, 2, 2], [1, 1, 2, 3]], [1, 1, 1, 1]


def _bottleneck(kind):
    block = kind(*_BOTTLENECK, is_training=False, w_project=torch.randn(1, 1, 4, 3))
    for layer in block.sub1, block.sub2, block.sub3:
        used(layer.bn)
    return block


def _block_params():
    return sbnet.calc_block_params_res_block([1, 8, 8, 4], [1, 4, 4, 1], *_BOTTLENECK, "SAME")


def _active_blocks():
    return sbnet.convert_mask_to_indices_custom(torch.eye(8)[None], _block_params(), 0.5)


def _sbnet():
    x = lambda: (torch.randn(1, 8, 8, 4),)
    sparse = lambda block, x: block(x, _active_blocks(), _block_params())
    yield "BlockParams", Case(_block_params, use=lambda params: params._asdict())
    yield "ReduceMask", Case(_active_blocks, use=lambda blocks: blocks._asdict())
    yield "ResBlockBottleneck", Case(partial(_bottleneck, sbnet.ResBlockBottleneck), x)
    build = partial(_bottleneck, sbnet.SparseResBlockBottleneck)
    yield "SparseResBlockBottleneck", Case(build, x, sparse)


CASES = {
    f"{group} {name}": case
    for group, cases in [
        ("nn", _layers),
        ("convert", _converted),
        ("model", _wrappers),
        ("operand", _operands),
        ("spconv", _spconv_layers),
        ("spconv", _spconv_values),
        ("sbnet", _sbnet),
    ]
    for name, case in cases()
}


class EveryOperator(nn.Module):
    """For `torch.export`: each operator that a forward pass can hold."""

    def __init__(self):
        super().__init__()
        self.conv = sc.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, padding_mode="reflect")
        self.up = sc.nn.ConvTranspose2d(CHANNELS, 2, 3, 2, 1, 1)
        self.pruned = _pruned_layer("PrunedConv", partial(nn.Conv2d, CHANNELS, 3, 3, 2))
        self.requires_grad_(False)
        self.weight, self.blocks = _weight(), _blocks()

    def forward(self, x, mask):
        stack = self.blocks.gather(x)
        return (
            self.conv(x, mask),
            self.up(x),
            self.pruned(x),
            sc.conv(x, self.conv.weight, padding=1, mask=mask, out=x.clone()),
            sc.conv(x, self.weight, padding=1, mask=mask, out=x.new_ones(1, 3, 8, 8)),
            sc.max_pool(x, 3, 2, 1),
            *sc.max_pool(x, 2, dilation=2, return_indices=True),
            sc.avg_pool(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            sc.adaptive_avg_pool(x, 3),
            self.blocks.scatter(stack, x, add=True),
            self.blocks.scatter(-stack, x.clone(), inplace=True),
        )
