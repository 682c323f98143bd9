"""The public functions: validate, choose a route, and register with PyTorch."""
