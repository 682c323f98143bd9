"""A capture is the program that eager PyTorch runs, or else the model runs as it is."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, ready
from support.kernels import kernels_launched
from support.process import run_python
from support.tensors import channels_last

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WRAPPERS = [sc.optimize, sc.Masked, sc.Stream]


def after_a_layer(function):
    return ready(Lambda(lambda x, conv: function(conv(x)), nn.Conv2d(3, 4, 3, bias=False)))


def both_layouts():
    return torch.randn(2, 3, 7, 7), channels_last(torch.randn(2, 3, 7, 7))


def _assigned(y):
    y.data = y.sign()
    return y


def _swapped(y):
    other = y * 2
    y.data, other.data = other.data, y.data
    return y - other


def _written_through(alias):
    def function(y):
        alias(y).relu_()
        return y

    return function


def _written_beside(alias):
    def function(y):
        other = alias(y)
        y[:, 1:].neg_()
        return other

    return function


VIEWS_OR_COPIES = {
    "contiguous": lambda y: y.contiguous(),
    "channels_last": lambda y: y.contiguous(memory_format=torch.channels_last),
    "to": lambda y: y.to(memory_format=torch.channels_last),
    "float": lambda y: y.float(memory_format=torch.contiguous_format),
    "reshape": lambda y: y.reshape(2, -1),
    "flatten": lambda y: nn.Flatten()(y)[:, 3:],
    "ravel": torch.ravel,
    "permuted": lambda y: y.permute(0, 2, 3, 1).contiguous(),
}
VIEWS = {
    "data": lambda y: y.data,
    "dropout of 0": lambda y: F.dropout(y, 0.0),
    "dropout2d of 0": lambda y: F.dropout2d(y, 0.0),
    "alpha dropout of 0": lambda y: F.alpha_dropout(y, 0.0, training=True),
    "to": lambda y: y.to(y.dtype),
    "chunk": lambda y: y.chunk(2, 1)[1],
}


@pytest.mark.parametrize("write", [_written_through, _written_beside])
@pytest.mark.parametrize("name", VIEWS)
def test_a_write_reaches_every_view(name, write):
    model = after_a_layer(write(VIEWS[name]))
    fast = sc.optimize(model)
    for x in both_layouts():
        assert_same(fast(x), model(x))


@pytest.mark.parametrize("write", [_written_through, _written_beside])
@pytest.mark.parametrize("name", VIEWS_OR_COPIES)
def test_a_write_reaches_as_far_as_in_the_layout_of_each_call(name, write):
    model, (x, other) = after_a_layer(write(VIEWS_OR_COPIES[name])), both_layouts()
    video = sc.Stream(model, 0)
    for each in x, other, x:
        assert_same(video(each), model(each))


PARTS_OF_A_MAP = {
    "strided slice": lambda y: y[..., 1::2, :3],
    "row": lambda y: y[1, :, -2],
    "narrow": lambda y: y.narrow(1, 1, 2),
    "split": lambda y: y.split([1, 2, 2], 3)[1],
    "unbind": lambda y: y.unbind(2)[3],
    "diagonal": lambda y: y.diagonal(1, 2, 3),
    "permuted": lambda y: y.permute(3, 0, 2, 1)[1:3].mT[0],
    "unfolded": lambda y: y.unfold(2, 2, 3),
    "expanded": lambda y: y[:, :1].expand(1, 2, 1, 5, 5),
    "empty": lambda y: y[:, :0],
}
WRITES = {
    "add": lambda part: part.add_(part.flip(0)),
    "assign": lambda part: part.copy_(part.double().cos().sum(0)),
    "number": lambda part: part.__setitem__(..., 3),
    "masked": lambda part: part.__setitem__(part > 0, -1.0),
    "out": lambda part: torch.mul(part.sin(), 2, out=part),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("part", PARTS_OF_A_MAP)
def test_a_write_to_a_part_reaches_views_taken_before_it(part, write):
    def function(y):
        earlier, copy = y[:, 1:].transpose(0, 2), y * 1
        WRITES[write](PARTS_OF_A_MAP[part](y))
        return y, earlier, copy

    model, x = after_a_layer(function), both_layouts()[0]
    torch.testing.assert_close(sc.optimize(model)(x), model(x))


def _decoded(y):
    boxes, scale = torch.empty_like(y), torch.tensor([1.0, 2.0, 3.0])
    scale[1:] *= 2
    boxes[..., :2] = y[..., :2] - y[..., 2:4]
    boxes[..., 2:] = y[..., 2:] * scale
    return boxes


@pytest.mark.parametrize(
    "function",
    [
        _assigned,
        _swapped,
        _decoded,
        lambda y: y.unsqueeze_(0).transpose_(1, 2).relu_(),
        lambda y: torch.add(y, 1, out=y.new_empty(0)),
        lambda y: y * int(torch.ones_like(y).sum()) if y.new_ones(1).type_as(y) else y,
        lambda y: y[:, torch.tensor([True, False, True, True])],
        lambda y: F.one_hot(y.argmax(1), 4).float(),
        lambda y: y if torch.compiler.is_compiling() else y * 1.001,
        lambda y: y.relu() if type(y) is torch.Tensor else y,
    ],
)
def test_what_needs_real_tensors_to_be_traced_is_captured(function):
    model = after_a_layer(function)
    fast = sc.optimize(model)
    for x in *both_layouts(), *both_layouts():
        assert_same(fast(x), model(x))


@torch.library.custom_op("skimconv_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def _caught(y):
    try:
        return y * y.max().item()
    except Exception:  # noqa: BLE001
        return y


@pytest.mark.parametrize(
    "function",
    [
        _caught,
        positives,
        lambda y: y * y.flatten().tolist()[0],
        lambda y: torch.from_numpy(np.asarray(y) * 2),
        lambda y: y[:, : y.argmax() % 3 + 1],
        lambda y: y.narrow(1, y.argmax() % 3, 1),
        lambda y: y.tensor_split(y.argmax()[None] % 3 + 1, 1)[0],
        lambda y: torch.where(y > 0)[0],
        lambda y: y.round().unique(),
        lambda y: y.flatten().repeat_interleave(y.flatten().gt(0).long()),
        lambda y: F.one_hot(y.abs().mul(3).long()),
        lambda y: y if torch.equal(y, y.relu()) else -y,
        lambda y: y + (torch.rand(()) < 2).item(),
    ],
)
def test_every_way_to_read_the_data_is_seen(function):
    model, x = after_a_layer(function), torch.randn(2, 3, 7, 7)
    fast = sc.optimize(model)
    with pytest.warns(RuntimeWarning, match="depends on the data"):
        fast(torch.zeros_like(x))
    assert torch.equal(fast(x), model(x))


def test_so_is_a_list_of_tensors_that_pytorch_reads():
    """In a new process: once any test has patched `Tensor.__getitem__`, PyTorch refuses these."""
    printed = run_python("""
        import torch, skimconv as sc
        from models.networks import Lambda

        for function in [
            lambda y: torch.tensor([y.max(), y.min()]),
            lambda y: torch.Tensor([y.max(), y.min()]),
            lambda y: y[:, [y.argmax() % 4, y.argmin() % 4]],
        ]:
            try:
                sc.optimize(Lambda(function).eval(), strict=True)(torch.zeros(2, 4, 7))
            except RuntimeError as error:
                print(error)
    """)
    assert printed.count("depends on the data") == 3


def test_a_look_at_a_mask_that_tracing_forgoes_is_captured():
    def forward(x, mask):
        return x if not torch.compiler.is_compiling() and mask.all() else x * mask

    fast, x = sc.optimize(Lambda(forward).eval()), torch.randn(2, 3, 4)
    for mask in torch.ones(4, dtype=torch.bool), torch.arange(4) > 1, torch.ones(2, 1, 1) > 0:
        assert torch.equal(fast(x, mask), x * mask)
    assert not torch.compiler.is_compiling()


@pytest.mark.parametrize(
    "alias",
    [
        lambda y: y.contiguous(),
        lambda y: y.type(y.dtype, memory_format=torch.channels_last),
        lambda y: torch.einsum("nchw->nhwc", y),
    ],
)
def test_a_write_counts_even_if_it_changes_nothing_at_first(alias):
    model, x = after_a_layer(lambda y: (alias(y).clamp_(max=9), y)[1]), both_layouts()[1]
    fast = sc.optimize(model)
    fast(x)
    assert_same(fast(50 * x), model(50 * x))


@pytest.mark.parametrize(
    "alias", [torch.Tensor.contiguous, lambda y: y.to(memory_format=torch.contiguous_format)]
)
@pytest.mark.parametrize("outputs", [1, 4])
def test_one_channel_has_two_layouts_too(alias, outputs):
    function = _written_through(alias)
    model = ready(Lambda(lambda x, conv: function(conv(x)), nn.Conv2d(1, outputs, 3)))
    fast, x = sc.optimize(model), torch.randn(2, 1, 7, 7)
    assert_same(fast(x), model(x))
    x = x.view(2, 7, 7, 1).permute(0, 3, 1, 2)
    assert_same(fast(x), model(x))


def _shuffled(y):
    return y.unflatten(1, (2, 2)).transpose(1, 2).contiguous().view_as(y).relu_() + y


def _on_a_diagonal(y):
    made = torch.zeros(5, 5)
    made.flatten()[::6] = 1
    return y + made


@pytest.mark.parametrize("function", [_shuffled, _on_a_diagonal])
def test_a_write_with_the_same_reach_in_both_layouts_is_captured(function):
    model = after_a_layer(function)
    fast = sc.optimize(model)
    for x in both_layouts():
        assert_same(fast(x), model(x))


@pytest.mark.parametrize("name", VIEWS_OR_COPIES)
def test_a_write_that_nothing_else_can_see_is_captured(name):
    model = after_a_layer(lambda y: VIEWS_OR_COPIES[name](y.tanh_()).relu_())
    fast = sc.optimize(model)
    for x in both_layouts():
        assert_same(fast(x), model(x))


def test_an_input_is_changed_in_the_layouts_where_the_model_changes_it():
    model = Lambda(lambda x: x.permute(0, 2, 3, 1).contiguous().relu_()).eval()
    fast, (copied, changed) = sc.optimize(model), both_layouts()
    assert_same(fast(copied), model(copied))
    with pytest.warns(RuntimeWarning, match="changes its inputs"):
        fast(changed)
    assert copied.min() < 0 == changed.min()


def test_a_view_takes_every_layout():
    model, x = after_a_layer(lambda y: y.view(2, -1)), both_layouts()[1]
    assert_same(sc.optimize(model)(x), model(x.contiguous()))
    branching = after_a_layer(lambda y: y.view(2, -1) if y.max() > 0 else y)
    with pytest.warns(RuntimeWarning, match="cannot be captured"):
        assert_same(sc.Stream(branching)(x), branching(x.contiguous()))


@pytest.mark.parametrize(
    ("rank", "function"),
    [
        (3, lambda y: F.pixel_shuffle(y, 2)),
        (3, lambda y: F.pixel_unshuffle(y, 2)),
        (2, lambda y: F.max_pool3d(y, 2)),
        (2, lambda y: F.max_pool3d(y, 2, return_indices=True)[0]),
        (2, lambda y: torch.take_along_dim(y, (y > 0).long())),
        (1, lambda y: torch.native_group_norm(y, None, None, 2, 4, 4, 2, 1e-5)[0]),
    ],
)
def test_an_operation_that_refuses_channels_last_is_not_given_it(rank, function):
    model = ready(Lambda(lambda x, conv: function(conv(x)), sc.nn.Conv(3, 4, 1, ndim=rank)))
    x = torch.randn(2, 3, *[4] * rank)
    assert_same(sc.optimize(model)(x), model(x))


def test_nor_is_it_given_one_channel_with_those_strides():
    model = ready(nn.Sequential(nn.Conv3d(1, 1, 1), nn.PixelShuffle(2)))
    x = torch.randn(4, 1, 4, 4, 7)
    with sc.backend("llvm"):
        assert_same(sc.optimize(model)(x), model(x))


def _in_another_thread(y):
    results = []
    worker = threading.Thread(target=lambda: results.append(y * 2))
    worker.start()
    worker.join()
    return results[0]


def _unless_compiling(function):
    """Looks at the data, so it is traced as if for export, and then does something else."""
    return lambda y: function(y) if torch.compiler.is_compiling() or y.isnan().any() else y


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("first", [torch.randn, torch.zeros], ids=["noise", "warm-up"])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_in_another_thread, "output 0 comes out"),
        (_unless_compiling(lambda y: y * 1.001), "output 0 comes out"),
        (_unless_compiling(torch.Tensor.half), "output 0 comes out"),
        (_unless_compiling(lambda y: (y, 1)), "returns other things"),
    ],
)
def test_what_tracing_misses_is_a_fallback_before_any_kernel_runs(function, reason, first, wrap):
    model, x = after_a_layer(function), torch.randn(2, 3, 7, 7)
    fast = wrap(model)
    with pytest.warns(RuntimeWarning, match=reason), kernels_launched() as launched:
        fast(first(x.shape))
    assert not launched
    x = x + 5 if wrap is sc.Stream else x
    assert torch.equal(fast(x), model(x))


def test_state_outside_the_model_is_not_frozen():
    count = itertools.count(1)
    fast, x = sc.optimize(Lambda(lambda x: x * next(count)).eval()), torch.rand(1, 2, 3)
    with pytest.warns(RuntimeWarning, match="comes out differently"):
        assert not torch.equal(fast(x), fast(x))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_draw_outside_pytorch_is_not_frozen_unless_it_is_ignored(draw):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    x = torch.rand(1, 2, 3)
    assert torch.equal(sc.optimize(Lambda(lambda x: x if draw() < 2 else -x).eval())(x), x)
    with pytest.warns(RuntimeWarning, match="comes out differently"):
        sc.optimize(Lambda(lambda x: x if draw() < 0.85 else -x).eval())(x)


class Keeping(nn.Module):
    def __init__(self, state, step):
        super().__init__()
        self.state, self.step = state, step

    def forward(self, x):
        return x + self.step(self.state)


@pytest.mark.parametrize(
    ("state", "step"),
    [
        (np.random.default_rng(0), lambda state: float(state.random() < 1e-3)),
        (random.Random(0), lambda state: float(state.random() < 1e-3)),
        (np.zeros(1), lambda state: np.add(state, 1, out=state).item() // 9),
        (torch.zeros(2), lambda state: state[0].add_(1) // 9),
        (iter(range(9)), next),
    ],
)
def test_state_inside_an_attribute_is_not_frozen(state, step):
    with pytest.warns(RuntimeWarning, match="attribute state|from call to call|its own state"):
        sc.optimize(Keeping(state, step).eval())(torch.rand(1, 2, 3))


def test_constant_integers_and_masks_tell_as_little_as_zeros():
    model = Lambda(_unless_compiling(lambda x: x * 0)).eval()
    for dtype in torch.uint8, torch.int64, torch.bool:
        with pytest.warns(RuntimeWarning, match="comes out differently"):
            sc.optimize(model)(torch.zeros(2, 4, dtype=dtype))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_an_input_made_in_inference_mode_is_captured(wrap):
    model = ready(Lambda(lambda x, net: (net(x), float("nan")), encoder(1)))
    with torch.inference_mode():
        for x in both_layouts():
            assert_same(wrap(model)(x)[0], model(x)[0])


def test_each_layout_is_traced_once_and_only_new_operations_are_checked():
    calls = []

    def forward(x):
        calls.append(x.shape)
        return x + 1 if x.is_contiguous() or x.stride(1) == 1 else -x

    model, counts = Lambda(forward).eval(), []
    fast, (x, last) = sc.optimize(model), both_layouts()
    for each in x, last, x, last, x[:1], x.mT:
        expected = model(each)
        calls.clear()
        assert torch.equal(fast(each), expected)
        counts.append(len(calls))
    assert counts == [3, 1, 0, 0, 1, 3]


def test_the_check_draws_none_of_the_callers_random_numbers():
    model, x = after_a_layer(lambda y: y + torch.rand_like(y)), torch.randn(2, 3, 7, 7)
    video = sc.Stream(model)
    found = []
    for each in model, video:
        torch.manual_seed(1)
        found.append([each(x), each(x), torch.rand(1)])
    assert not torch.equal(*found[1][:2])
    torch.testing.assert_close(found[0][2], found[1][2])


def test_a_refused_first_call_does_not_spoil_the_capture():
    model = ready(nn.Embedding(5, 3))
    fast, x = sc.optimize(model), torch.arange(5)
    with pytest.raises(IndexError):
        fast(x + 1)
    assert_same(fast(x), model(x))


def test_attention_is_recorded_as_its_plain_operations():
    model = ready(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    x = torch.randn(2, 9, 16)
    assert_same(sc.optimize(model)(x), model(x))
    assert "linear1" in [layer.name for layer in sc.profile(model, x, repeats=1).layers]


def test_a_sparse_tensor_is_left_to_the_model():
    model, x = sc.nn.SubmanifoldConv2d(3, 4, 3).eval(), torch.randn(1, 3, 5, 5)
    video = sc.Stream(model, 10)
    with pytest.warns(RuntimeWarning, match="it is given a SparseTensor"):
        video(sc.SparseTensor.from_dense(-x))
    sparse = sc.SparseTensor.from_dense(x)
    assert_same(video(sparse).features, model(sparse).features)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_compiled_code_calls_a_wrapper(wrap):
    model, x = encoder(2), torch.rand(1, 3, 32, 32)
    wrapped = wrap(model)
    compiled = torch.compile(lambda x: wrapped(x * 2) + 1, backend="eager")
    for step in range(3):
        x[..., 5 * step : 5 * step + 4, :9] += 1
        assert_same(compiled(x), model(x * 2) + 1)
    assert_same(torch.compile(wrapped, backend="eager")(x), model(x))
