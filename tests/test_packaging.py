"""The wheel is pure Python, complete, and works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import skimconv as sc
from support.process import run_python

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # Without isolation the build needs no network.
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True)
    (built,) = folder.glob("*.whl")
    return built


def test_wheel_is_pure_python_and_has_the_package_version(wheel):
    assert wheel.name == f"skimconv-{sc.__version__}-py3-none-any.whl"


def test_wheel_holds_the_sources_and_the_licence_and_nothing_else(wheel):
    source = ROOT / "src"
    modules = {path.relative_to(source).as_posix() for path in source.rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    records = {name for name in names if ".dist-info/" in name}
    assert names - records == modules | {"skimconv/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in records)


def test_installed_command_runs_the_demo_without_extras(wheel, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    (distribution,) = metadata.distributions(path=[str(site)])
    (command,) = distribution.entry_points.select(group="console_scripts", name="skimconv")
    np.save(tmp_path / "scan.npy", [[10.0, 0.0, 0.0]])
    script = f"""
import sys
sys.modules.update(av=None, PIL=None, matplotlib=None)
import skimconv, {command.module}
print(skimconv.__file__)
sys.exit({command.module}.{command.attr}(["demo", "scan.npy"]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert result.stdout.startswith(str(site))
    assert "Largest difference" in result.stdout


def test_torch_compile_finds_the_backend_by_its_name(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    script = """
import sys, torch
layer, x = torch.nn.Conv2d(3, 4, 3).requires_grad_(False), torch.randn(1, 3, 8, 8)
torch.testing.assert_close(torch.compile(lambda x: layer(x), backend="skimconv")(x), layer(x))
print(sys.modules["skimconv.models.compiling"].__file__)
"""
    assert run_python(script, PYTHONPATH=str(tmp_path)).startswith(str(tmp_path))
