import pytest
import torch

from triton_backend.watching import module


@pytest.fixture
def fresh_memory_is_nan():
    """Deterministic mode fills it, so a missed store shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def tf32_card(triton, monkeypatch):
    """The interpreter then takes the tiles, and the rounding, of a card with matrix units."""
    card = module("launch").Card(1, bool(torch.version.hip))
    for name in "conv", "sparse":
        monkeypatch.setattr(module(name), "card_of", lambda _: card)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
