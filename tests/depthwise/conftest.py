import pytest
import torch


@pytest.fixture(autouse=True)
def _own_kernels_on_memory_full_of_nan(llvm):
    """Deterministic mode fills fresh memory with NaN, so a missed store shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
