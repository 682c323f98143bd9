"""Training: in two processes, and the example."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import skimconv as sc
from nn import ddp_worker

LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_4d.py"


@pytest.mark.skipif(
    not (LOOPBACK and torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="needs gloo and a named loopback interface",
)
def test_two_processes_one_with_an_empty_mask_match_one_process(tmp_path):
    with sc.backend("torch"):
        expected = ddp_worker.train(ddp_worker.seeded_network(), slice(None))
    assert all(gradient.any() for step in expected for gradient in step)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    workers = [
        subprocess.Popen([sys.executable, ddp_worker.__file__, rank, tmp_path], env=environment)
        for rank in "01"
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    for rank in "01":
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, {"llvm": expected, "torch": expected})


def test_the_example_learns():
    losses, accuracy = runpy.run_path(str(EXAMPLE))["train"](steps=40)
    assert max(losses[-5:]) < losses[0] / 2
    assert accuracy > 0.8
