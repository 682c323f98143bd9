"""Convolutions for PyTorch that skip work.

The names in `__all__` are the public interface. Every other name and module is private.
"""

from skimconv.backends import backend
from skimconv.ops.conv import conv, conv_transpose

__version__ = "0.1.0"

__all__ = ["__version__", "backend", "conv", "conv_transpose"]
