import json
from collections import OrderedDict

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, encoder, pruned, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def model():
    stem = nn.Sequential(nn.Conv2d(3, 10, 3), nn.BatchNorm2d(10), nn.ReLU())
    layers = OrderedDict(stem=stem, thin=pruned(nn.Conv2d(10, 20, 1)), pool=nn.MaxPool2d(2))
    return ready(nn.Sequential(layers))


def test_rows_have_the_users_names_and_the_work_done(model, llvm):
    report = sc.profile(model, torch.randn(2, 3, 12, 12), repeats=2)
    stem, thin, pool = report.layers
    assert (stem.name, stem.route) == ("stem.0", "gather")
    assert stem.operations == ("conv2d", "batch_norm", "relu")
    assert (stem.multiply_adds, stem.skipped_multiply_adds) == (200 * 270, 0)
    assert (thin.name, thin.route, thin.reason, thin.density) == (
        "thin",
        "pruned",
        "90% zeros",
        0.1,
    )
    assert (thin.multiply_adds, thin.skipped_multiply_adds) == (200 * 20, 200 * 180)
    assert (pool.name, pool.density) == ("pool", None)
    assert all(layer.seconds > 0 and layer.dense_seconds > 0 for layer in report.layers)
    assert min(report.capture_seconds, report.handling_seconds, report.dense_seconds) > 0


def test_table_json_and_plot(model, tmp_path):
    report = sc.profile(model, torch.randn(1, 3, 12, 12), repeats=1)
    assert "conv2d + batch_norm + relu" in str(report)
    assert [row["name"] for row in json.loads(report.to_json())["layers"]][-1] == "pool"
    pytest.importorskip("matplotlib")
    (axes,) = report.plot(tmp_path / "layers.png").axes
    assert axes.patches[0].get_width() == pytest.approx(1e3 * report.layers[0].seconds)
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_an_exported_program_keeps_its_layer_names(model, tmp_path):
    x, model = torch.randn(1, 3, 12, 12), model[:1]
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(sc.optimize(loaded)(x), model(x))
    assert [layer.name for layer in sc.profile(loaded, x, repeats=1).layers] == ["stem.0"]


def test_a_model_that_cannot_be_captured_is_one_row_that_says_why():
    with pytest.warns(RuntimeWarning):
        report = sc.profile(Lambda(lambda x: x[x > 0]).eval(), torch.randn(1, 3, 4))
    (layer,) = report.layers
    assert "depends on the data" in layer.reason
    assert f"Runs in PyTorch: Lambda, {layer.reason}" in report.overview()


def test_the_overview_names_the_operation_that_stops_skipping():
    mix = Lambda(lambda x: torch.fft.fft2(x).abs())
    layers = OrderedDict(first=nn.Conv2d(3, 16, 3), mix=mix, last=nn.Conv2d(16, 16, 1))
    x = torch.randn(1, 3, 12, 12)
    report = sc.profile(ready(nn.Sequential(layers)), x, mask=torch.eye(10), repeats=1)
    assert "Stops skipping: mix (fft_fft2) runs the layers before it in full" in str(report)


def test_steps_appear_in_pytorchs_profiler():
    part, x = sc.Masked(encoder(2)), torch.randn(1, 3, 8, 8)
    part(x)
    with torch.profiler.profile(acc_events=True) as recording:
        part(x, mask=torch.eye(8))
    names = {event.name for event in recording.events()}
    assert {"skimconv::Masked", "skimconv::gather 0", "skimconv::gather 2"} <= names


def test_bad_arguments_are_refused(model):
    x = torch.randn(1, 3, 12, 12)
    with pytest.raises(TypeError, match="not Masked"):
        sc.profile(sc.optimize(model), x, mask=torch.ones(5, 5))
    with pytest.raises(ValueError, match="repeats is 0"):
        sc.profile(model, x, repeats=0)
