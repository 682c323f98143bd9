import collections
import copy
import dataclasses
import os
import pickle
from unittest import mock

import pytest
import safetensors
import torch
from torch import nn

import skimconv as sc
from fuzz.files import RARE, RARE_LAYERS, rare_model
from models.networks import Lambda, UNet, assert_same, encoder, pruned, random_graph, ready
from skimconv.jit.target import NEON, use_target


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def reloaded(path):
    def reloaded(wrapper, *inputs, **named):
        if inputs or named:
            wrapper(*inputs, **named)
        sc.save(wrapper, path)
        return sc.load(path)

    return reloaded


def pruned_classifier():
    layers = [nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 128, 3, 2)]
    layers += [nn.ConvTranspose2d(128, 64, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    layers += [nn.Linear(256, 500)]
    weighted = nn.Conv2d, nn.ConvTranspose2d, nn.Linear
    return ready(nn.Sequential(*(pruned(x) if isinstance(x, weighted) else x for x in layers)))


@pytest.mark.parametrize("seed", range(9))
def test_a_loaded_model_gives_the_bits_of_the_saved_one(seed, reloaded):
    model, x = random_graph(seed), torch.rand(2, 3, 24, 28)
    fast = sc.optimize(model)
    loaded = reloaded(fast, x)
    assert torch.equal(loaded(x), fast(x))
    assert_same(loaded(x.contiguous(memory_format=torch.channels_last)), model(x))


@pytest.mark.parametrize("parts", [*zip(RARE), *RARE_LAYERS])
def test_rarer_operators(parts, reloaded):
    model, x = rare_model(*parts), torch.randn(2, 3, 8, 8)
    with sc.backend("torch"), torch.no_grad():
        assert_same(reloaded(sc.optimize(model), x)(x)[0], model(x)[0])


def test_filling_by_index(reloaded):
    model = ready(Lambda(lambda x: x.index_fill(1, torch.tensor([0, 2]), 5.0)))
    x = torch.randn(2, 3, 4)
    assert_same(reloaded(sc.optimize(model), x)(x), model(x))


def test_the_kind_and_the_settings_are_kept(reloaded):
    model, x = ready(UNet()), torch.rand(1, 3, 32, 48)
    masked, mask = reloaded(sc.Masked(model, exact=True), x), torch.rand(32, 48) < 0.1
    assert (type(masked), masked._exact, masked._strict) == (sc.Masked, True, False)
    assert_same(masked(x, mask=mask), model(x) * mask)
    layers = {"down.1.0": 0.25}
    video = reloaded(sc.Stream(model, 0.5, layer_thresholds=layers, tolerance=0.1, strict=True), x)
    assert (type(video), video._exact, video._strict) == (sc.Stream, False, True)
    assert (video.threshold, video.layer_thresholds, video.tolerance) == (0.5, layers, 0.1)
    assert_same(video(x + 0.25), model(x + 0.25))  # no frame was held
    assert_same(video(x), model(x + 0.25))
    assert_same(video.fork()(x), model(x))


def test_a_capture_for_all_sizes_stays_one(reloaded):
    model = ready(UNet())
    loaded = reloaded(sc.optimize(model), torch.rand(1, 3, 16, 16))
    assert_same(loaded(x := torch.rand(3, 3, 40, 24)), model(x))
    for shape, reason in [((1, 4, 16, 16), "3 channels"), ((1, 3, 18, 16), "must match")]:
        with pytest.raises(ValueError, match=rf"cannot take float32 \[1, .*{reason}"):
            loaded(torch.rand(shape))
    assert_same(loaded(x), model(x))


def test_a_model_that_reads_sizes_serves_those_that_it_has_met(reloaded, path):
    model = ready(Lambda(lambda x, net: net(x) / x.shape[-1], encoder(channels=64)))
    fast, inputs = sc.optimize(model), [torch.rand(1, 3, 8, width) for width in (8, 9, 10)]
    reloaded(fast, inputs[0])
    of_one = path.stat().st_size
    loaded = reloaded(fast, inputs[1])
    assert path.stat().st_size < 1.02 * of_one
    for x in inputs[:2]:
        assert_same(loaded(x), model(x))
    with pytest.raises(ValueError, match=r"8, 10\], but .*\[1, 3, 8, 8\]; float32 \[1, 3, 8, 9\]"):
        loaded(inputs[2])
    with pytest.raises(ValueError, match="inputs are float64"):
        loaded(inputs[0].double())
    with pytest.raises(ValueError, match="cannot take a object"):
        loaded(object())


@pytest.mark.parametrize("prepare", [lambda model: model, sc.convert], ids=["hooks", "converted"])
def test_pruned_weights_are_compact_and_skipped(prepare, reloaded, path):
    model, x = pruned_classifier(), torch.rand(4, 3, 40, 40)
    loaded = reloaded(sc.optimize(prepare(model)), x)
    assert path.stat().st_size < 0.15 * sum(each.nbytes for each in model.parameters())
    with mock.patch.object(sc.PrunedWeight, "to_dense", side_effect=AssertionError):
        with sc.backend("llvm"):
            assert_same(loaded(x), model(x))
    routes = {layer.name: layer.route for layer in sc.profile(loaded, x, repeats=1).layers}
    assert routes["3"] == "pruned"


def test_a_pruned_weight_that_no_rule_takes(reloaded):
    model, x = ready(pruned(nn.Conv2d(3, 8, 3))), torch.rand(3, 9, 9)
    assert_same(reloaded(sc.optimize(model), x)(x), model(x))


def test_another_cpu_and_another_backend(reloaded):
    model, x = pruned_classifier(), torch.rand(1, 3, 12, 12)
    loaded = reloaded(sc.optimize(model), x)
    with use_target(NEON.on_host()):
        assert_same(loaded(x), model(x))
    with sc.backend("torch"):
        assert_same(loaded(x), model(x))


Pair = collections.namedtuple("Pair", "low high")


def test_nested_arguments_and_results(reloaded):
    class Nested(nn.Module):
        def forward(self, maps, *, gain, mode="sum"):
            total = maps["a"] + maps["b"][0] * gain
            return {"pair": Pair(*total.chunk(2)), 3: [total.max(1), None, mode, torch.ones(2)]}

    model, maps = Nested().eval(), {"a": torch.rand(4, 3), "b": (torch.rand(4, 3),)}
    loaded = reloaded(sc.optimize(model), maps, gain=2.0)
    found, expected = loaded(maps, gain=2.0), model(maps, gain=2.0)
    assert_same(found["pair"].high, expected["pair"].high)
    assert torch.equal(found[3][0].indices, expected[3][0].indices)
    assert (found[3][1:3], found[3][3].tolist()) == ([None, "sum"], [1, 1])
    with pytest.raises(ValueError, match=r"gain=3\.0.* takes: .*gain=2\.0"):
        loaded(maps, gain=3.0)


def test_an_output_of_transformers_needs_no_class(reloaded):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, x = ready(transformers.ViTModel(config)), torch.rand(2, 3, 16, 16)
    found, expected = reloaded(sc.optimize(model), pixel_values=x)(pixel_values=x), model(x)
    assert [*found] == [*expected]
    assert found.pooler_output is found["pooler_output"] is found[1]
    assert_same(found.last_hidden_state, expected.last_hidden_state)
    assert not dataclasses.is_dataclass(found)


def test_an_exported_program(reloaded):
    model, x = ready(UNet()), torch.rand(1, 3, 16, 16)
    exported = torch.export.export(model, (x,)).run_decompositions({}).module()
    assert_same(reloaded(sc.optimize(exported), x)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(dtype, reloaded):
    fast, x = sc.optimize(pruned_classifier().to(dtype)), torch.rand(1, 3, 9, 9, dtype=dtype)
    loaded = reloaded(fast, x)
    assert_same(loaded(x), fast(x), 1e-2)
    assert loaded.to(dtype).cpu() is loaded
    with pytest.raises(TypeError, match="keeps its dtypes"):
        loaded.float()


def test_autocast_is_part_of_a_call(reloaded):
    fast, x = sc.optimize(encoder()), torch.rand(1, 3, 9, 9)
    with torch.autocast("cpu"):
        loaded = reloaded(fast, x)
        assert torch.equal(loaded(x), fast(x))
    with pytest.raises(ValueError, match="with autocast to bfloat16"):
        loaded(x)


def test_random_numbers_are_drawn_as_by_the_model(reloaded):
    model, x = Lambda(lambda x: x + torch.randn_like(x) + torch.rand(3)).eval(), torch.rand(2, 3)
    found = []
    for each in reloaded(sc.optimize(model), x), model:
        torch.manual_seed(0)
        found.append(each(x))
    assert_same(*found)


def test_a_loaded_wrapper_is_an_ordinary_one(reloaded, path):
    model, x = pruned_classifier(), torch.rand(1, 3, 9, 9)
    loaded = reloaded(sc.optimize(model), x)
    path.write_bytes(b"")  # it does not depend on the file
    expected = loaded(x)
    for other in copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), reloaded(loaded):
        assert torch.equal(other(x), expected)
    state = loaded.state_dict()
    state[[*state][-1]] += 1  # the last bias
    loaded.load_state_dict(state)
    assert_same(loaded(x), expected + 1)


def test_a_loaded_wrapper_can_become_another_kind(reloaded):
    model, x = ready(UNet()), torch.rand(1, 3, 32, 48)
    loaded, mask = reloaded(sc.Stream(model, 0.5), x), torch.rand(32, 48) < 0.1
    assert_same(reloaded(sc.Masked(loaded, strict=True))(x, mask=mask), model(x) * mask)
    assert sc.Stream(loaded).threshold == 0.02
    loaded.register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match="do not nest"):
        sc.optimize(loaded)


@pytest.mark.parametrize("prepare", [lambda model: model, sc.convert])
def test_a_loaded_wrapper_is_captured_with_an_outer_model(prepare, reloaded):
    model, x = pruned_classifier(), torch.rand(1, 3, 9, 9)
    (inner := sc.optimize(prepare(model)))(other := torch.rand(2, 3, 12, 9))
    fast = sc.optimize(nn.Sequential(nn.Tanh(), reloaded(inner, x), nn.Tanh()).eval(), strict=True)
    for each in x, other:
        assert_same(fast(each), model(each.tanh()).tanh())
    assert_same(reloaded(fast)(x), fast(x))


def test_an_outer_model_does_not_give_it_other_sizes(reloaded):
    inner = sc.optimize(Lambda(lambda x: x / x.shape[-1]).eval())
    outer = sc.optimize(nn.Sequential(reloaded(inner, x := torch.rand(1, 2, 4))).eval())
    assert_same(outer(x), x / 4)
    with pytest.raises(ValueError, match="the saved model takes"):
        outer(torch.rand(1, 2, 5))


def test_any_reader_of_safetensors_opens_it(reloaded, path):
    reloaded(sc.optimize(model := encoder(1)), torch.rand(1, 3, 9, 9))
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("0"), model[0].weight)
        assert file.metadata()["version"] == "1"


def _branching(x, net):
    return net(x) if x.sum() > 0 else x


@pytest.mark.filterwarnings("ignore:.*cannot be captured")
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_branching, "not captured whole, because a branch or a number depends on the data"),
        (lambda x, net: torch.fft.rfft(net(x)).abs().sinc(), r"aten\.fft_rfft.*, aten\.sinc"),
        (lambda x, net: (net(x), b"bytes"), "it uses a bytes"),
        (lambda x, net: x * torch.tensor(1j), "tensor of torch.complex64"),
        (lambda x, net: x.argmax(1) // (x.argmin(1) + 1), "divides integers by what may be -1"),
    ],
)
def test_what_cannot_be_saved_says_why_and_leaves_the_old_file(function, reason, path):
    fast = sc.optimize(ready(Lambda(function, encoder())))
    fast(torch.rand(1, 3, 8, 8))
    path.write_text("old")
    with pytest.raises(ValueError, match=f"Lambda cannot be saved: .*{reason}"):
        sc.save(fast, path)
    assert ([*path.parent.iterdir()], path.read_text()) == ([path], "old")


def test_constants_are_computed_beforehand_by_whatever_operators(reloaded):
    model = Lambda(lambda x: x * torch.fft.fft(torch.arange(4.0)).abs()).eval()
    assert_same(reloaded(sc.optimize(model), x := torch.rand(4))(x), model(x))


def test_indices_that_come_from_a_convolution(reloaded):
    def look_up(x, net):
        sizes = net(x).abs()
        return torch.arange(8.0)[(sizes / sizes.amax() * 7.5).long()]

    fast, x = sc.optimize(ready(Lambda(look_up, encoder(1)))), torch.rand(1, 3, 8, 8)
    assert torch.equal(reloaded(fast, x)(x), fast(x))


def test_a_call_that_the_model_refuses_does_not_count(reloaded):
    fast, x = sc.optimize(encoder()), torch.rand(1, 3, 8, 8)
    with pytest.raises(TypeError):
        fast(x.numpy())
    assert torch.equal(reloaded(fast, x)(x), fast(x))


@pytest.mark.skipif(os.name != "posix", reason="modes and pipes")
def test_a_file_keeps_its_mode_and_a_pipe_stays_one(reloaded, path):
    path.touch(0o600)
    reloaded(fast := sc.optimize(encoder()), torch.rand(1, 3, 8, 8))
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="no regular file"):
        sc.save(fast, pipe)


def test_bad_arguments(path):
    fast = sc.optimize(encoder())
    with pytest.raises(TypeError, match="wrapper is a Sequential"):
        sc.save(encoder(), path)
    with pytest.raises(ValueError, match="call the wrapper first"):
        sc.save(fast, path)
    fast(torch.rand(1, 3, 8, 8))
    with pytest.raises(FileNotFoundError, match=r"missing\W+model"):
        sc.save(fast, path.parent / "missing" / "model")
    with pytest.raises(PermissionError if os.name == "nt" else IsADirectoryError):
        sc.load(path.parent)
    with pytest.raises(FileNotFoundError):
        sc.load(path)
    fast.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has hooks"):
        sc.save(fast, path)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_writing_is_atomic(error, reloaded, path):
    reloaded(fast := sc.optimize(encoder()), torch.rand(1, 3, 8, 8))
    before = path.read_bytes()
    with mock.patch("os.fsync", side_effect=error), pytest.raises(type(error)):
        sc.save(fast, path)
    assert ([*path.parent.iterdir()], path.read_bytes()) == ([path], before)
