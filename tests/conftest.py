"""Makes every test repeatable, keeps it out of the user's kernel cache, and picks its backends.

A test that takes `backend` is shared between backends. On the CPU, "triton" means Triton's slow
interpreter, so it gets only those marked `interpreted`. With `--device cuda` it gets all of them.
"""

import collections
import contextlib
import gc
import itertools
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

_BACKENDS = {"cpu": ["llvm", "torch", "auto", "triton"], "cuda": ["triton", "torch", "auto"]}
_SHARING_FIXTURES = {"backend", "route"}
_CPU_ROUTES = {"llvm", "tiled", "scatter", "densified"}
_CPU_FOLDERS = {"cli", "depthwise", "fuzz", "llvm", "reliability"}
_MARKERS = [
    "interpreted(every=1): a shared test of which every n-th case runs in Triton's interpreter",
    "cpu_only: left out with --device cuda",
    "gpu_only: left out without --device cuda",
]


def pytest_addoption(parser):
    parser.addoption("--device", choices=sorted(_BACKENDS), default="cpu", help="of all tensors")
    parser.addoption(
        "--interpret-all",
        action="store_true",
        help="run every shared test in Triton's interpreter too, which is very slow",
    )
    parser.addoption(
        "--every-variant",
        action="store_true",
        help="compile the costliest case of every GPU tile and look for spills, which is slow",
    )


def pytest_configure(config):
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("device") == "cuda":
        _use_gpu(config)
    else:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    if "SKIMCONV_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="skimconv-tests-")
        os.environ["SKIMCONV_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def _use_gpu(config):
    if not torch.cuda.is_available():
        raise pytest.UsageError(f"--device is cuda, but PyTorch {torch.__version__} finds no GPU")
    os.environ.pop("TRITON_INTERPRET", None)
    from support.placing import placing

    stack = contextlib.ExitStack()
    stack.enter_context(placing("cuda"))
    config.add_cleanup(stack.close)
    torch.backends.cudnn.allow_tf32 = False  # most comparisons are exact


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = _BACKENDS[metafunc.config.getoption("device")]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before -k, so that it does not change which case is the n-th
def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cuda":
        items[:] = filter(_suits_gpu, items)
        return
    items[:] = [item for item in items if not item.get_closest_marker("gpu_only")]
    # The longest tests go first, so that no worker idles at the end.
    items.sort(key=lambda item: item.path.name != "test_ahead_of_time.py")
    if not config.getoption("interpret_all"):
        counters = collections.defaultdict(itertools.count)
        items[:] = [item for item in items if _is_affordable(item, counters, config.args)]


def pytest_collection_finish():
    """Else every full pass of the collector would walk PyTorch and all collected tests."""
    gc.collect()
    gc.freeze()


def _shared_backends(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {parameters[name] for name in _SHARING_FIXTURES if name in parameters}


def _suits_gpu(item):
    backends = _shared_backends(item)
    needs_cpu = (
        item.get_closest_marker("cpu_only")
        or item.path.parent.name in _CPU_FOLDERS
        or "llvm" in item.fixturenames
        or backends & _CPU_ROUTES
    )
    return not needs_cpu and bool(backends or "triton" in item.fixturenames)


def _is_affordable(item, counters, asked_for):
    if "triton" not in _shared_backends(item):
        return True
    if any(each.endswith(f"::{item.name}") for each in asked_for):
        return True
    marker = item.get_closest_marker("interpreted")
    number = next(counters[item.path, item.originalname])
    return marker is not None and number % marker.kwargs.get("every", 1) == 0


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _guarded_scratch():
    """For the whole session, since plans outlive a test."""
    from support.scratch import guarded_scratch

    with guarded_scratch():
        yield


@pytest.fixture(scope="session")
def triton_installed():
    from skimconv.backends.triton import obstacle

    if reason := obstacle(torch.get_default_device()):
        pytest.skip(f"the Triton backend cannot run: {reason}")
    from triton_backend.interpreter import hastened

    with hastened():
        yield


@pytest.fixture
def backend(request):
    """Runs the test once with each backend forced, and once with "auto"."""
    if request.param == "triton":
        request.getfixturevalue("triton_installed")
    with sc.backend(request.param):
        yield request.param


@pytest.fixture
def triton(triton_installed):
    with sc.backend("triton"):
        yield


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
