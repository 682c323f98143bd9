import json
import sys
from functools import partial

import av
import numpy as np
import pytest
from PIL import Image

from skimconv.cli import main

NETS = """
from torch import nn

def build():
    print("building")
    model = nn.Sequential()
    model.add_module("stem", nn.Conv2d(3, 16, 3, padding=1))
    model.add_module("norm", nn.BatchNorm2d(16))
    model.add_module("head", nn.Conv2d(16, 16, 1))
    return model

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 1).double()

    def forward(self, x, scale):
        strides.append(x.stride())
        return {"map": self.conv(x), "scale": scale * 2}

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def deep():
    return nn.Sequential(*(nn.Conv2d(16, 16, 1) for _ in range(48)))

def broken():
    raise OSError("no weights\\nand more words")

class Detector(nn.Module):
    def forward(self, x):
        return (x > 0.5).nonzero().tolist() or [[0]]

def missed(result, reference):
    return abs(len(result) - len(reference))

def broken_metric(result, reference):
    raise KeyError("boxes")

same = nn.Identity()
gray = nn.Conv2d(1, 4, 1)
flat = nn.Linear(4, 2)
number = 3
strides = []
"""


@pytest.fixture
def skimconv(capsys, monkeypatch):
    """Runs the command in this process, and returns its status, output and error output."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def layers(skimconv):
    def run(*arguments):
        status, output, _ = skimconv("profile", *arguments, "--json", "--repeats", 1)
        assert status == 0
        return {layer["name"]: layer for layer in json.loads(output)["layers"]}

    return run


@pytest.fixture
def _project(tmp_path, monkeypatch):
    """The current folder, with nets.py in it."""
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("nets", None)


@pytest.fixture
def _clip(write_video):
    """In clip.mkv a box of 4 x 4 blinks, and the top row fades in by one level a frame."""
    frames = np.zeros((8, 16, 24, 3), np.uint8)
    frames[1::2, 8:12, 8:12] = 255, 102, 51
    frames[:, 0] = np.arange(8)[:, None, None]
    write_video("clip.mkv", frames)


@pytest.fixture
def masked_demo(skimconv):
    """The demo's first part alone, which is all that most tests are about."""
    return partial(skimconv, "demo", "--only", "masked")


@pytest.fixture
def write_video(tmp_path):
    """Writes RGB frames to a file, without loss unless another codec is named.

    `turn` is degrees anticlockwise, and whether a player then mirrors the picture.
    """

    def write(name, frames, codec="ffv1", pixel_format="bgr0", turn=None, **options):
        path = tmp_path / name
        with av.open(str(path), "w", options=options) as container:
            stream = container.add_stream(codec, rate=25)
            stream.height, stream.width = frames[0].shape[:2]
            stream.pix_fmt = pixel_format
            if turn:
                stream.set_display_rotation(*turn)
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
        return path

    return write


@pytest.fixture
def square_image(tmp_path):
    """A white square of 10 x 10 on black, 64 x 48. Its edges cover 12 x 12 less 8 x 8 pixels."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[10:20, 30:40] = 255
    path = tmp_path / "square.png"
    Image.fromarray(pixels).save(path)
    return path
