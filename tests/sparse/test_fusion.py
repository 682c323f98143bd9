"""Which steps `optimize` fuses into a sparse convolution, and that no result changes."""

import ctypes
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
import skimconv.compat.minkowski as ME
import skimconv.compat.spconv as spconv
from skimconv.jit.target import TARGETS, use_target
from sparse.checks import random_sparse
from sparse.fusion import Written, calibrated, check, plane, residual_block

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def in_place_block(m, x):
    y = m.norm(m.first(x).features)
    y += x.features
    return y.relu_()


def sum_of_own_input(m, x):
    y = m.first(x)
    return y + m.second(y)


def two_branches(m, x):
    return torch.relu(m.norm(m.first(x)) + m.second(x))


def every_value_is_kept(m, x):
    y = m.first(x)
    z = m.norm(y)
    return y, z, F.silu(z), z + x


def input_changes_afterwards(m, x):
    y = m.first(x)
    x.features.zero_()
    return m.norm(y)


def result_changes_after_a_reader(m, x):
    y = m.first(x)
    z = m.second(y)
    y.features.relu_()
    return y, z


def result_changes_after_a_step(m, x):
    y = m.first(x).features
    z = m.norm(y)
    return y.tanh_(), z


def residual_changes_afterwards(m, x):
    other = x.features * 2
    y = m.first(x).features + other
    other += 1
    return y, other


def added_to_itself(m, x):
    y = m.first(x).features
    return y + y


def weights_change_through_data(m, x):
    y = m.norm(m.first(x))
    m.first.weight.data.mul_(0.5)
    m.norm.running_mean.add_(1)
    return y


def gradients_inside(m, x):
    with torch.enable_grad():
        features = x.features.clone().requires_grad_()
        return torch.autograd.grad(m.first(x.with_features(features)).features.sum(), features)


def read_by_another_thread(m, x):
    y, found = m.norm(m.first(x)).features, []
    reader = threading.Thread(target=lambda: found.append(y * 2))
    reader.start()
    reader.join()
    return found[0], y


def referred_to_weakly(m, x):
    y = m.first(x)
    reference = weakref.ref(y.features)
    return sc.max_pool(y, 2), m.second(y), reference() * 1


def under_a_mode_of_its_own(m, x):
    with torch.device("cpu"):
        y = F.relu(m.first(x))
    return F.relu(m.second(y))


def with_an_attribute(m, x):
    y = m.first(x).features
    y.factor = 2
    return y.relu_() * y.factor


PROGRAMS = [
    (residual_block, ["conv relu", "conv batch_norm add relu"]),
    (in_place_block, ["conv batch_norm add relu"]),
    (sum_of_own_input, ["conv", "conv add"]),
    (two_branches, ["conv batch_norm add relu", "conv"]),
    (every_value_is_kept, ["conv"]),
    (input_changes_afterwards, ["conv"]),
    (result_changes_after_a_reader, ["conv", "conv"]),
    (result_changes_after_a_step, ["conv"]),
    (residual_changes_afterwards, ["conv add"]),
    (added_to_itself, ["conv"]),
    (weights_change_through_data, ["conv batch_norm"]),
    (gradients_inside, ["conv"]),
    (read_by_another_thread, ["conv batch_norm"]),
    (referred_to_weakly, ["conv", "max_pool", "conv"]),
    (under_a_mode_of_its_own, ["conv relu", "conv relu"]),
    (with_an_attribute, ["conv relu"]),
    (lambda m, x: m.norm(F.relu(m.first(x))), ["conv relu"]),
    (lambda m, x: F.relu(F.dropout(m.first(x), 0.5, False)), ["conv relu"]),
    (lambda m, x: torch.add(m.first(x).features, x.features, alpha=2), ["conv"]),
    (lambda m, x: m.first(x).features + x.features[:1], ["conv"]),
    (lambda m, x: m.first(x).features + x.features.double(), ["conv"]),
    (lambda m, x: F.relu(m.first(x) + 1), ["conv"]),
    (lambda m, x: F.batch_norm(m.first(x), None, None, training=True), ["conv"]),
    (lambda m, x: torch.tensor(m.first(x).features.numpy()), ["conv"]),
]


@pytest.mark.parametrize(("code", "fused"), PROGRAMS)
def test_what_is_fused(code, fused):
    assert check(Written(code), plane()) == fused


def test_in_inference_mode_and_under_autocast():
    model = Written(residual_block)
    with torch.inference_mode():
        assert check(model, plane()) == ["conv relu", "conv batch_norm add relu"]
    with torch.autocast("cpu"):
        assert check(model, plane(), rtol=0.05, atol=0.1)[0] == "conv relu"


ACTIVATIONS = [
    *(nn.ReLU6(), nn.LeakyReLU(0.2, inplace=True), nn.Hardtanh(-0.5, 2), nn.Hardswish()),
    *(nn.Hardsigmoid(), nn.Sigmoid(), nn.SiLU(), nn.Tanh(), nn.GELU(), nn.GELU("tanh")),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(activation):
    model = Written(lambda m, x: activation(m.norm(m.first(x))), channels=3)
    assert len(check(model, plane(3))[0].split()) == 3


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.machine.name)
@pytest.mark.parametrize(("channels", "groups"), [(70, 1), (18, 2), (21, 21)])
def test_every_target(target, channels, groups, llvm):
    with use_target(target.on_host()):
        fused = check(Written(in_place_block, channels, groups), plane(channels))
    assert fused == ["conv batch_norm add relu"]


def test_polynomials_are_not_for_float64_or_exact():
    model = Written(lambda m, x: F.gelu(m.norm(m.first(x))))
    assert check(model, plane(), sc.optimize(model, exact=True)) == ["conv batch_norm"]
    wide = plane(dtype=torch.float64)
    assert check(model.double(), wide, rtol=1e-12, atol=1e-12) == ["conv batch_norm"]


class Extension(torch.autograd.Function):
    """It works on raw memory, where no mode sees it."""

    @staticmethod
    def forward(ctx, x):
        ctypes.memset(x.data_ptr(), 0, 4 * x.shape[1])
        return torch.ones(())


def clear_first_row(x):
    with torch._C.DisableTorchFunction():
        Extension.apply(x)


@pytest.mark.parametrize("when", range(4))
@pytest.mark.parametrize("what", ["input", "latest", "residual"])
def test_an_extension_may_write_anywhere(when, what):
    def code(m, x):
        other = x.features * 2
        y = m.first(x).features
        for number, step in enumerate((m.norm, lambda y: y + other, F.relu, lambda y: y)):
            if number == when:
                clear_first_row({"input": x.features, "latest": y, "residual": other}[what])
            y = step(y)
        return y

    check(Written(code), plane())


def test_an_extension_that_reads_a_fused_value_gets_an_error_or_a_contiguous_one():
    def code(m, x):
        y = m.first(x).features
        given = y.contiguous() if m.is_careful else y
        with torch._C.DisableTorchFunction():
            given.data_ptr()
        return m.norm(y)

    model = Written(code)
    model.is_careful = True
    assert check(model, plane()) == ["conv"]
    model.is_careful = False
    with pytest.raises(RuntimeError, match="data pointer"):
        check(model, plane())


def test_a_model_may_change_its_ways():
    def code(m, x):
        m.calls += 1
        y = m.first(x)
        z = m.norm(y)
        if m.calls == 2:
            m.first.weight.data.mul_(2)
            F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True)
        return (y, F.relu(z)) if m.calls == 3 else F.relu(z)

    def late(m, x):
        m.calls += 1
        if m.calls == 3:
            m.first.weight.data.mul_(2)
        y = m.norm(m.first(x))
        return F.relu(y) if m.calls < 3 else (y.features.tanh_(), x.features.zero_())

    def reads_one_early(m, x):
        m.calls += 1
        y = m.first(x)
        z = m.norm(y)
        other = m.second(y if m.calls == 2 else x)
        del y
        if m.calls == 2:
            x.features.zero_()
        return F.relu(z), other

    for each in code, late, reads_one_early:
        model = Written(each)
        model.calls = 0
        check(model, plane())


def test_compiled_pieces_inside():
    torch.compiler.reset()
    piece = torch.compile(lambda x: F.gelu(x) * 3, fullgraph=True, backend="aot_eager")

    def code(m, x):
        x.features.sub_(1)
        return piece(m.norm(m.first(x)).features)

    assert check(Written(code), plane()) == ["conv batch_norm"]


def test_the_first_call_has_the_bits_of_the_later_ones():
    for dtype in torch.float32, torch.bfloat16:
        fast, x = sc.optimize(Written(residual_block).to(dtype)), plane(dtype=dtype)()
        assert torch.equal(fast(x).features, fast(x).features)


def test_an_error_leaves_nothing_behind():
    model = Written(residual_block)
    fast = sc.optimize(model)
    with pytest.raises(ValueError, match="channels"):
        fast(plane(3)())
    with pytest.raises(RuntimeError, match="size"):
        sc.optimize(Written(lambda m, x: m.first(x).features + torch.ones(7, 7)))(plane()())
    assert not torch._C._len_torch_function_stack()
    assert check(model, plane(), fast)[0] == "conv relu"


def test_spconvs_residual_block():
    class Block(spconv.SparseModule):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = spconv.SubMConv2d(4, 8, 3, indice_key="a"), nn.BatchNorm1d(8)
            self.shortcut = spconv.SparseSequential(spconv.SubMConv2d(4, 8, 1), nn.BatchNorm1d(8))

        def forward(self, x):
            y = self.conv(x)
            y = y.replace_feature(self.norm(y.features))
            y = y.replace_feature(y.features + self.shortcut(x).features)
            return y.replace_feature(F.relu(y.features))

    def make(repeats=0):
        x = random_sparse((9, 9), 4)
        rows = torch.arange(len(x.features) + repeats) % len(x.features)
        return spconv.SparseConvTensor(x.features[rows], x.coords[rows].int(), (9, 9), 2)

    down = spconv.SparseConv2d(8, 8, 2, 2, indice_key="b")
    up = spconv.SparseInverseConv2d(8, 4, 2, "b")
    layers = Block(), down, nn.BatchNorm1d(8), nn.ReLU(), up, nn.ReLU()
    model = calibrated(spconv.SparseSequential(*layers))
    expected = ["conv batch_norm add relu", "conv batch_norm relu", "conv_transpose relu"]
    assert check(model, make) == expected
    check(model, lambda: make(repeats=5))


def test_minkowskis_residual_block():
    model = calibrated(ME.modules.resnet_block.BasicBlock(6, 6, dimension=2))

    def make():
        x = random_sparse((9, 9), 6)
        return ME.SparseTensor(x.features, x.coords.int() - torch.tensor([0, 4, 4]).int())

    assert check(model, make) == ["conv batch_norm relu", "conv batch_norm add relu"]
