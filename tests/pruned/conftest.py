import pytest

import skimconv as sc
from llvm.steering import forcing
from pruned.cases import KINDS
from skimconv.backends import adapters
from support.algorithms import chosen, parts_of, preferring

# The backend of each, and its algorithm.
_ROUTES = {
    "tiled": ("llvm", "pruned_tiles"),
    "scatter": ("llvm", "scatter"),
    "densified": ("auto", "densified"),
    "products": ("torch", "products"),
    "torch": ("torch", "densified"),
}


@pytest.fixture(params=KINDS)
def problem(request):
    return KINDS[request.param]


@pytest.fixture(params=["tiled", "scatter", "densified", "products", "torch", "triton", "auto"])
def route(request, monkeypatch):
    """Runs the test once on each route, whatever the estimates say, and once as they choose."""
    name = request.param
    if name == "triton":
        request.getfixturevalue("triton_installed")
    if name not in _ROUTES:
        with sc.backend(name):
            yield name
        return
    backend, algorithm = _ROUTES[name]
    steer = forcing
    if algorithm == "densified":
        monkeypatch.setattr(adapters, "is_huge", lambda *_: False)
        steer = preferring
    with sc.backend(backend), steer(algorithm), chosen() as names:
        yield name
    others = [each for each in names if algorithm not in parts_of(each)]
    assert len(others) < len(names)
    if algorithm == "densified":  # whose inner plan chooses dense algorithms for its parts
        others = [each for each in others if parts_of(each) & {"pruned_tiles", "scatter"}]
    if not hasattr(request.function, "hypothesis"):  # which draws more phases than tiles take
        assert not others
