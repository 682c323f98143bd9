"""Architectures as `transformers` writes them, narrow and shallow, with random weights."""

import pytest
import torch

import skimconv as sc
from models.networks import assert_same, patches, ready

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CONFIGS = {
    "ResNet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]},
    "MobileNetV2": {"depth_multiplier": 0.25},
    "EfficientNet": {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
    "ConvNextV2": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [2, 1]},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_all_wrappers_equal_the_model(name):
    config = getattr(transformers, f"{name}Config")(**CONFIGS[name])
    model = ready(getattr(transformers, f"{name}Model")(config))
    x = torch.randn(2, 3, 97, 128)
    for layer in model.modules():  # the default initialisation lets the input's signal die out
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear)):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    model(x)
    model.eval()
    moved = x + 5 * patches(2, 97, 128)[:, None]
    expected, fast, video = model(moved), sc.optimize(model), sc.Stream(model, 0)
    assert (video(x)[0] - expected[0]).abs().max() > 1e-3 * expected[0].abs().max()
    for actual in fast(pixel_values=moved), video(moved):
        assert type(actual) is type(expected)
        assert_same(actual.last_hidden_state, expected.last_hidden_state)
        assert_same(actual.pooler_output, expected.pooler_output)
    steps = sc.profile(fast, pixel_values=x, repeats=1).layers
    assert not [
        step for step in steps if step.operations[-1] == "pad" or step.operations[0] == "batch_norm"
    ]
    left = {s.reason for s in steps if "conv2d" in s.operations and s.route == "torch"}
    assert left <= {"PyTorch is faster here"}
    mask = patches(2, *expected[0].shape[2:], count=0)
    actual = sc.Masked(model)(moved, mask={"last_hidden_state": mask})
    assert_same(actual.last_hidden_state, expected.last_hidden_state * mask[:, None])
