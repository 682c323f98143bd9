"""examples/detect_on_video.py, with a stand-in for DETR."""

import re
import runpy
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from torch import nn

EXAMPLE = Path(__file__).parents[2] / "examples" / "detect_on_video.py"


class Result(NamedTuple):
    logits: torch.Tensor
    pred_boxes: torch.Tensor


class SeesLight(nn.Module):
    """Finds one object in the middle of a bright frame, and none in a dark one."""

    def forward(self, x):
        light = 20 * x.mean((1, 2, 3)).view(1, 1, 1)
        return Result(torch.cat([light, -light], 2), torch.full((1, 1, 4), 0.5))


def test_boxes_are_drawn_on_the_frames_that_have_objects(tmp_path, capsys):
    clip, output = tmp_path / "clip.mp4", tmp_path / "boxes.mp4"
    with av.open(clip, "w") as file:
        encoder = file.add_stream("h264", 10, width=128, height=96)
        for level in 30, 30, 160, 160, 160:
            pixels = np.full((96, 128, 3), level, np.uint8)
            file.mux(encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(encoder.encode())
    runpy.run_path(str(EXAMPLE))["annotate"](SeesLight().eval(), {0: "lamp"}, clip, output, 0.1, 4)
    with av.open(output) as file:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in file.decode(video=0)]
    on_the_left_edge = [frame[60, 32] for frame in frames]
    assert [green > red + 100 for red, green, _ in on_the_left_edge] == [False, False, True, True]
    assert re.fullmatch(r"Stream .* ms a frame\noptimize .* ms a frame\n", capsys.readouterr().out)
