import pytest
import torch

from support.algorithms import preferring


@pytest.fixture(autouse=True)
def _own_kernels_on_memory_full_of_nan(llvm):
    """Deterministic mode fills fresh memory with NaN, so a missed store shows."""
    torch.use_deterministic_algorithms(True)
    with preferring("depthwise"):
        yield
    torch.use_deterministic_algorithms(False)
