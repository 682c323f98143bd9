from functools import partial

import av
import numpy as np
import pytest
from PIL import Image

from skimconv.cli import main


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
