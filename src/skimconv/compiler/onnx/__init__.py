"""ONNX files as PyTorch modules. Nothing here is imported before a file is loaded."""

import importlib.util
import os

from torch import nn


def load_onnx(path: str | os.PathLike[str]) -> nn.Module:
    """The model in an ONNX file, as an ordinary module on the CPU, in evaluation mode.

    It takes the file's inputs by position or by name, and returns a tensor, or a tuple of several.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, or it needs what is not supported, all of which is listed.
        ImportError: The extra `skimconv[onnx]` is not installed.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path is a {type(path).__name__}, but must be a str or a path")
    if importlib.util.find_spec("onnx") is None:
        raise ImportError('reading ONNX files needs an extra: pip install "skimconv[onnx]"')
    from skimconv.compiler.onnx.loading import load

    return load(os.fspath(path))
