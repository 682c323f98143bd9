import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import PARTS, Lambda, assert_same, encoder, patches, pruned, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPE = (2, 16, 20, 40)
OUTS = {
    "contiguous": lambda: torch.randn(SHAPE),
    "channels-last": lambda: torch.randn(2, 20, 40, 16).movedim(-1, 1),
    "sliced": lambda: torch.randn(2, 17, 20, 80)[:, 1:, :, ::2],
}
ENDS = {
    "residual": lambda: Lambda(lambda x, conv: (conv(x) + x).relu(), nn.Conv2d(16, 16, 1)),
    "pruned": lambda: Lambda(lambda x, conv: conv(x) + x, pruned(nn.Conv2d(16, 16, 1))),
    "depthwise": lambda: nn.Conv2d(16, 16, 3, padding=1, groups=16),
    "grouped": lambda: nn.Conv2d(16, 16, 3, padding=1, groups=4),
    "prelu": lambda: nn.PReLU(16),
    "softmax": lambda: nn.Softmax(1),
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("name", ["auto", "llvm", "torch"])
def test_out_keeps_its_values_outside_the_mask(end, name):
    model, x = ready(nn.Sequential(encoder(1), ENDS[end]())), torch.randn(2, 3, 20, 40)
    part, expected = sc.Masked(model), model(x)
    for share in 0, 0.03, 0.98, 1:
        for make in OUTS.values():
            mask, out = torch.rand(2, 1, 20, 40) < share, make()
            before = out.clone()
            with sc.backend(name):
                assert part(x, mask=mask, out=out) is out
            assert_same(out, torch.where(mask, expected, before))
            assert torch.equal(out * ~mask, before * ~mask)


def test_each_layer_computes_exactly_what_the_next_reads():
    mask = torch.zeros(50, 70)
    mask[20, 33] = mask[0, 0] = -2
    report = sc.profile(sc.Masked(encoder()), torch.randn(1, 3, 50, 70), mask=mask, repeats=1)
    assert [round(layer.computed * 3500) for layer in report.layers] == [25 + 9, 9 + 4, 1 + 1]


@pytest.mark.parametrize("name", PARTS)
def test_regions_pass_through_all_but_global_operations(name):
    model = ready(nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), PARTS[name]()))
    x = torch.randn(1, 3, 40, 40)
    mask = torch.zeros(model(x).shape[2:])
    mask[9, 9] = 1
    first = sc.profile(model, x, mask=mask, repeats=1).layers[0]
    if name in ("global", "unknown"):
        assert first.computed == 1
        assert "in full before 2" in first.reason
    else:
        assert 0 < first.computed < 0.03


def test_each_output_has_its_own_mask(backend):
    def forward(x, trunk, head):
        y = trunk(x)
        return {"features": y, "boxes": [head(y)], "score": x.mean((2, 3))}

    model, x = ready(Lambda(forward, encoder(1), nn.Conv2d(16, 4, 3, 2))), torch.randn(2, 3, 21, 21)
    part, expected = sc.Masked(model), model(x)
    fine, coarse, out = patches(2, 21, 21), patches(1, 10, 10)[0], torch.ones(2, 4, 10, 10)
    for mask in {"features": fine, "boxes": [coarse]}, (fine, [coarse], None):
        actual = part(x, mask=mask, out={"boxes": [out]})
        assert actual["boxes"][0] is out
        assert_same(out, torch.where(coarse, expected["boxes"][0], 1))
        assert_same(actual["features"], expected["features"] * fine[:, None])
        assert_same(actual["score"], expected["score"])
    with pytest.raises(ValueError, match="must mirror the model's output"):
        part(x, mask=fine)
    with pytest.raises(ValueError, match="has the key 'box'"):
        part(x, mask={"box": coarse})
    with pytest.raises(ValueError, match="pass None for this one"):
        part(x, mask={"score": torch.ones(3)})


def test_a_model_that_cannot_be_captured_is_still_masked():
    model = ready(Lambda(lambda x, net: net(x) * x.max().item(), encoder(1)))
    x, mask = torch.randn(1, 3, 9, 9), patches(1, 9, 9)
    with pytest.warns(RuntimeWarning, match="depends on the data"):
        assert_same(sc.Masked(model)(x, mask=mask), model(x) * mask)


@pytest.mark.parametrize(
    ("named", "error", "message"),
    [
        ({"mask": torch.ones(8, 8)}, ValueError, r"must be \[6, 6\]"),
        ({"mask": torch.ones(1, 3, 6, 6)}, ValueError, r"must be \[6, 6\]"),
        ({"mask": [[1]]}, TypeError, "mask is a list"),
        ({"mask": torch.ones(6, 6, device="meta")}, ValueError, "mask is on meta"),
        ({"out": torch.zeros(1, 3, 8, 8)}, ValueError, "out has shape"),
        ({"out": torch.zeros(1, 3, 6, 6).double()}, TypeError, "out is torch.float64"),
        ({"out": torch.zeros(6).expand(1, 3, 6, 6)}, ValueError, "overlaps itself"),
        ({"out": torch.zeros(1, 3, 6, 6, requires_grad=True)}, ValueError, "inference only"),
    ],
)
def test_bad_masks_and_outs_are_refused(named, error, message):
    named = {"out": torch.zeros(1, 3, 6, 6)} | named
    with pytest.raises(error, match=message):
        sc.Masked(nn.Conv2d(3, 3, 3).eval())(torch.randn(1, 3, 8, 8), **named)
    assert not named["out"].any()


def test_an_earlier_result_serves_as_out_with_its_numbers():
    masked = sc.Masked(Lambda(lambda x: {"y": x * 2, "count": 3}).eval())
    x, mask = torch.ones(1, 2, 3, 3), torch.eye(3, dtype=torch.bool)
    result = masked(x * 2, mask={"y": mask, "count": 3}, out=masked(x))
    assert torch.equal(result["y"], x * 2 + mask * 2)


def test_out_may_not_be_an_input():
    x = torch.randn(1, 3, 8, 8)
    with pytest.raises(ValueError, match="out shares memory with input"):
        sc.Masked(nn.Conv2d(3, 3, 1).eval())(x, out=x)
