"""From a Python function that describes loops to machine code on PyTorch's threads."""
