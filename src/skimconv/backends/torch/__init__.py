"""Plain PyTorch, for any device."""
