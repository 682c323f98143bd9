"""The saved form of a pruned layer."""

import struct
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import skimconv as sc
from models.checks import assert_state, removed, snapshot
from support.tensors import DTYPES

# Written once by release 0.1.0. Never regenerate it: a new format gets a new file beside it.
VERSION_1 = Path(__file__).parent / "fixtures" / "pruned_v1.safetensors"
VERSION_1_WEIGHTS = {
    "0.weight": ((4, 2, 50, 50), {0: 1.5, 1: -2.0, 129: 3.0, 258: 0.25, 19999: -8.0}),
    "1.weight": ((4, 3, 2, 2), {5: 2.0, 47: -1.0}),
    "2.weight": ((3, 2), {1: 4.0, 4: -0.5}),
}


def version_1_network():
    return nn.Sequential(nn.Conv2d(2, 4, 50), nn.ConvTranspose2d(4, 3, 2), nn.Linear(2, 3, False))


def test_version_1_opens():
    state = safetensors.torch.load_file(VERSION_1)
    expected = {"0.bias": torch.arange(4.0), "1.bias": torch.arange(3.0)}
    for key, (shape, values) in VERSION_1_WEIGHTS.items():
        expected[key] = torch.zeros(shape).put_(
            *map(torch.tensor, zip(*values.items(), strict=True))
        )
    torch.testing.assert_close(sc.dense_state_dict(state), expected, rtol=0, atol=0)
    dense, x = version_1_network(), torch.randn(1, 2, 50, 50)
    dense.load_state_dict(expected)
    torch.testing.assert_close(sc.convert(version_1_network(), state_dict=state)(x), dense(x))


def pruned_layer(amount=0.8):
    return sc.nn.PrunedConv.from_dense(removed(nn.Conv2d(4, 6, 3), amount))


def written_by_hand(shape, gaps, count):
    """From the description in docs/convert.md."""
    checksum = zlib.crc32(struct.pack(f"<{len(shape)}q", *shape) + bytes(gaps))
    return {
        "weight_format_version": torch.tensor(1),
        "weight_shape": torch.tensor(shape),
        "weight_gaps": torch.tensor(gaps, dtype=torch.uint8),
        "weight_checksum": torch.tensor(checksum),
        "weight_values": torch.ones(count),
    }


def test_the_format_is_as_documented():
    weight = torch.zeros(2, 300).put_(torch.tensor([0, 3, 304]), torch.ones(3))
    layer = sc.nn.PrunedLinear(300, 2, bias=False)
    layer.set_weight(sc.PrunedWeight.from_dense(weight))
    assert_state(layer, written_by_hand((2, 300), [0, 2, 0xAC, 0x02], 3))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(64, 64, 3, 3), (256, 64, 1, 1)], ids=str)
def test_a_quarter_of_the_dense_size_at_90_percent_zeros(shape, dtype):
    dense = removed(nn.Conv2d(shape[1], shape[0], shape[2:]), 0.9).to(dtype)
    layer = sc.nn.PrunedConv.from_dense(dense)
    ours, theirs = (len(safetensors.torch.save(each.state_dict())) for each in (layer, dense))
    assert ours <= theirs / 4


def test_a_huge_kernel_costs_its_non_zeros():
    side = 2**30
    gaps = torch.tensor([0, *(2 ** (7 * n) + step for n in range(1, 9) for step in (-1, 0))])
    positions = torch.cat([(gaps + 1).cumsum(0) - 1, torch.tensor([side * side - 1])])
    indices = torch.stack([positions * 0, positions * 0, positions // side, positions % side])
    layer, fresh = (sc.nn.PrunedConv(1, 1, (side, side)) for _ in range(2))
    weight = sc.PrunedWeight.from_coo(indices, torch.randn(18), (1, 1, side, side))
    layer.set_weight(weight)
    saved = safetensors.torch.save(layer.state_dict())
    assert len(saved) < 1000
    fresh.load_state_dict(safetensors.torch.load(saved))
    assert torch.equal(fresh.pruned_weight.indices, indices)
    assert torch.equal(fresh.weight_values, weight.values)


@pytest.mark.parametrize("amount", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_another_pattern(amount, assign):
    layer, source, x = pruned_layer(), pruned_layer(amount), torch.randn(1, 4, 5, 5)
    layer(x)
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert_state(layer, source.state_dict())
    assert torch.equal(layer(x), source(x))


def test_loading_into_a_layer_built_on_the_meta_device():
    with torch.device("meta"):
        layer = sc.nn.PrunedConv(4, 6, (3, 3))
    source = pruned_layer().half()
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_state(layer, source.state_dict())


def test_an_optimiser_made_before_loading_trains_the_new_values():
    layer, source, x = pruned_layer(), pruned_layer(0.5), torch.randn(1, 4, 5, 5)
    optimizer, old_loss = torch.optim.SGD(layer.parameters(), lr=0.1), layer(x).sum()
    old_loss.backward()
    layer.load_state_dict(source.state_dict())
    layer(x).sum().backward()
    optimizer.step()
    assert (layer.weight_values != source.weight_values).all()


def test_editing_a_state_dict_does_not_reach_the_pattern():
    layer, state = pruned_layer(), pruned_layer(0.5).state_dict()
    layer.load_state_dict(state)
    before = snapshot(layer)
    state["weight_gaps"].fill_(99), layer.state_dict()["weight_gaps"].fill_(99)
    assert_state(layer, before)


def test_hooks_may_rename_keys_before_loading():
    def rename(module, state, *_):
        state.update({key.removeprefix("old_"): state.pop(key) for key in list(state)})

    layer, state = pruned_layer(), pruned_layer(0.5).state_dict()
    layer.register_load_state_dict_pre_hook(rename)
    layer.load_state_dict({f"old_{key}": value for key, value in state.items()})
    assert_state(layer, state)


def test_an_absent_weight_is_a_missing_key():
    layer = pruned_layer()
    before = snapshot(layer)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight_values", "bias"]
    assert_state(layer, before)


def test_an_absent_bias_raises_after_the_weight_is_loaded_as_in_pytorch():
    source = pruned_layer(0.5)
    for layer, other in (pruned_layer(), source), (nn.Conv2d(4, 6, 3), source.to_dense()):
        state, bias = other.state_dict(), layer.bias.clone()
        del state["bias"]
        with pytest.raises(RuntimeError, match=r'Missing key.*"bias"'):
            layer.load_state_dict(state)
        assert torch.equal(layer.weight, source.weight)
        assert torch.equal(layer.bias, bias)


def changed(key, change):
    return lambda state: state.update({key: change(state[key])})


def replaced(gaps, count, shape=(6, 4, 3, 3)):
    return lambda state: state.update(written_by_hand(shape, gaps, count))


DAMAGE = [
    (changed("weight_format_version", lambda t: t + 1), "is 2, .* reads version 1 .upgrade"),
    (changed("weight_format_version", lambda t: t * 0), "is 0, .*damaged"),
    (changed("weight_format_version", lambda t: 1), "must be a torch.Tensor"),
    (changed("weight_gaps", lambda t: t.flip(0)), "damaged"),
    (changed("weight_gaps", lambda t: t[:-1]), "damaged"),
    (changed("weight_gaps", torch.Tensor.float), "must hold torch.uint8"),
    (changed("weight_gaps", lambda t: t.to("meta")), "on meta"),
    (changed("weight_shape", lambda t: t.flip(0)), "damaged"),
    (changed("weight_shape", lambda t: -t), "no negative size"),
    (changed("weight_checksum", lambda t: t + 1), "damaged"),
    (changed("weight_values", lambda t: t[:-1]), "one value for each index"),
    (changed("weight_values", lambda t: t[None]), "with 1 axes"),
    (changed("weight_values", torch.Tensor.long), "floating-point"),
    (changed("weight_values", torch.Tensor.to_sparse), "strided"),
    (changed("bias", lambda t: t[:-1]), r'"bias": it has shape \[5\], but .* needs \[6\]'),
    (replaced([0], 1, (4, 6, 3, 3)), r"shape \[4, 6, 3, 3\], but .* needs \[6, 4, 3, 3\]"),
    (replaced([107, 107, 0], 3), "outside the shape"),
    (replaced([*[0xFF] * 8, 0x7F] * 2, 2), "outside the shape"),
    (replaced([3, 0x80], 1), "cut off"),
    (replaced([*[0x80] * 9, 1], 1), "longer than 9 bytes"),
    *(
        (lambda state, key=key: state.pop(key), f"{key} is missing")
        for key in written_by_hand((1,), [], 0)
    ),
]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_damaged_or_newer_state_is_refused_and_the_old_weights_stay(damage, message, strict):
    layer, state = pruned_layer(), pruned_layer(0.5).state_dict()
    before = snapshot(layer)
    damage(state)
    with pytest.raises(ValueError, match=message) as caught:
        layer.load_state_dict(state, strict=strict)
    assert isinstance(caught.value, RuntimeError)
    assert_state(layer, before)
