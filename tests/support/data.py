"""Real data, which is not part of the repository."""

import json
import os
from pathlib import Path

import pytest

_FOLDER = Path(os.environ.get("SKIMCONV_DATA", Path(__file__).parents[3] / "shared" / "data"))


def data_file(name):
    """Its path. Skips the test where it is absent."""
    if not (_FOLDER / name).exists():
        pytest.skip(f"{name} is not in SKIMCONV_DATA ({_FOLDER})")
    return _FOLDER / name


def known_answers(project, op):
    """Cases from the tests of FluxML/NNlib.jl ("nnlib") or uber-research/sbnet ("sbnet")."""
    cases = json.loads(data_file("known-answers.json").read_text())["cases"]
    found = [case for case in cases if (case["project"], case["op"]) == (project, op)]
    assert found, f"no known answers for {op} of {project}"
    return found
