import pytest

import skimconv as sc
from pruned.cases import KINDS
from skimconv.backends.llvm import pruned as llvm_pruned
from skimconv.ops import pruned_routes

_BACKENDS = {"tiled": "llvm", "scatter": "llvm", "densified": "auto", "products": "torch"}


@pytest.fixture(params=KINDS)
def problem(request):
    return KINDS[request.param]


@pytest.fixture(params=["tiled", "scatter", "densified", "products", "torch", "triton", "auto"])
def route(request, monkeypatch):
    """Runs the test once on each route, whatever the estimates say, and once as they choose."""
    name = request.param
    if name == "triton":
        request.getfixturevalue("triton_installed")
    if name != "auto":
        monkeypatch.setattr(llvm_pruned, "_scatters", lambda *_: name == "scatter")
        monkeypatch.setattr(pruned_routes, "is_dense_faster", lambda *_, **__: True)
        monkeypatch.setattr(pruned_routes, "is_huge", lambda *_: name == "products")
    with sc.backend(_BACKENDS.get(name, name)):
        yield name
