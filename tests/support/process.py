"""Runs code in a new interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)

needs_gloo = pytest.mark.skipif(
    not (_LOOPBACK and torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="needs gloo and a named loopback interface",
)


def run_python(code, **environment):
    """What `code` prints. It can import `support`."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_two_ranks(script, folder):
    """What each of two processes, joined over loopback, saved in `folder`."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": _LOOPBACK}
    workers = [
        subprocess.Popen([sys.executable, script, rank, folder], env=environment) for rank in "01"
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]
