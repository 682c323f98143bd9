import pytest

from skimconv.jit.target import use_target


@pytest.fixture(autouse=True)
def _forced(llvm):
    """Every test in this folder is about the LLVM backend."""


@pytest.fixture
def target(request):
    """Plans and compiles for the target that the test is indirectly given."""
    with use_target(request.param):
        yield request.param
