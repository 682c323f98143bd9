"""Training: in two processes, and the example."""

import runpy
from pathlib import Path

import torch

import skimconv as sc
from nn import ddp_worker
from support.process import needs_gloo, run_two_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_4d.py"


@needs_gloo
def test_two_processes_one_with_an_empty_mask_match_one_process(tmp_path):
    with sc.backend("torch"):
        expected = ddp_worker.train(ddp_worker.seeded_network(), slice(None))
    assert all(gradient.any() for step in expected for gradient in step)
    for found in run_two_ranks(ddp_worker.__file__, tmp_path):
        torch.testing.assert_close(found, {"llvm": expected, "torch": expected})


def test_the_example_learns():
    losses, accuracy = runpy.run_path(str(EXAMPLE))["train"](steps=40)
    assert max(losses[-5:]) < losses[0] / 2
    assert accuracy > 0.8
