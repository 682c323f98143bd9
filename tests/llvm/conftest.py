import pytest


@pytest.fixture(autouse=True)
def _forced(llvm):
    """Every test in this folder is about the LLVM backend."""
