"""Files of each version of the format load, and give what their models gave."""

import pytest
import safetensors.torch

import skimconv as sc
from models.networks import assert_same
from saving.generate import FOLDER, tensors_of
from skimconv.compiler.saving.container import VERSION

each_version = pytest.mark.parametrize("version", range(1, VERSION + 1))


def stored(version, name):
    return FOLDER / f"version_{version}" / f"{name}.safetensors"


@each_version
@pytest.mark.parametrize("name", ["optimize", "Masked", "Stream"])
def test_a_file_gives_its_models_results(version, name):
    loaded = sc.load(stored(version, name))
    record = safetensors.torch.load_file(stored(version, "record"))
    for number in 0, 1:
        expected = [record[key] for key in sorted(record) if key.startswith(f"{name} {number}")]
        for pair in zip(tensors_of(loaded(record[f"input {number}"])), expected, strict=True):
            assert_same(*(each.float() for each in pair))


@each_version
def test_a_file_keeps_its_kind_and_settings(version):
    fast, masked, video = (sc.load(stored(version, x)) for x in ("optimize", "Masked", "Stream"))
    assert (fast._exact, type(masked), masked._strict) == (True, sc.Masked, True)
    assert (video.threshold, video.tolerance, video.layer_thresholds) == (0.25, 0.125, {"3": 0.5})
    result = fast(safetensors.torch.load_file(stored(version, "record"))["input 0"])
    assert (result["pair"]._fields, result["rest"][0].label) == (("low", "high"), "max")
