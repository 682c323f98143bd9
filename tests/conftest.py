"""Makes every test repeatable, and keeps the suite out of the user's kernel cache."""

import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

import skimconv as sc

pytest.register_assert_rewrite("support")

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    # A first example may compile a kernel, and the fixtures here hold no state between examples.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


def pytest_configure(config):
    if "SKIMCONV_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="skimconv-tests-")
        os.environ["SKIMCONV_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _guarded_scratch():
    """For the whole session, since plans outlive a test."""
    from support.scratch import guarded_scratch

    with guarded_scratch():
        yield


@pytest.fixture(params=["llvm", "torch"])
def backend(request):
    """Runs the test once with each backend forced."""
    with sc.backend(request.param):
        yield request.param


@pytest.fixture
def llvm():
    with sc.backend("llvm"):
        yield


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
