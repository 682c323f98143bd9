import pytest
import torch


@pytest.fixture
def fresh_memory_is_nan():
    """Deterministic mode fills it, so a missed store shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
