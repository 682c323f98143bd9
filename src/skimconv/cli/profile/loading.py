"""From `module:factory` or a `.pt2` file to a model in evaluation mode."""

import contextlib
import importlib
import logging
import operator
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

from skimconv.cli.errors import (
    CommandError,
    check_has_content,
    errors_of_reading,
    errors_of_user_code,
)


def load_model(source: str) -> nn.Module:
    if source.lower().endswith(".pt2"):
        return _exported(Path(source))
    module, _, name = source.partition(":")
    if not all(word.isidentifier() for word in f"{module}.{name}".split(".")):
        raise CommandError(
            f"MODEL is {source!r}, but must be a .pt2 file or module:factory, such as nets:build "
            "for the function build in nets.py"
        )
    model = _built(module, name)
    with contextlib.suppress(NotImplementedError):  # An exported module's mode is fixed.
        model.eval()
    return model


def _built(module_name: str, name: str) -> nn.Module:
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does, but an installed command does not.
    with errors_of_user_code(f"cannot import {module_name}"):
        module = importlib.import_module(module_name)
    with errors_of_user_code(f"cannot build {module_name}:{name}"):
        found = operator.attrgetter(name)(module)
        model = found() if callable(found) and not isinstance(found, nn.Module) else found
    if not isinstance(model, nn.Module):
        raise CommandError(
            f"{module_name}:{name} gives an object of type {type(model).__name__}, "
            "but must give a torch.nn.Module"
        )
    return model


def _exported(path: Path) -> nn.Module:
    with errors_of_reading(path):
        check_has_content(path)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            before = logging.root.manager.disable
            logging.disable(logging.CRITICAL)  # PyTorch logs a traceback before it raises.
            try:
                model: nn.Module = torch.export.load(file).module()
            except Exception as error:
                raise ValueError(
                    "it is damaged, or not from torch.export.save, or from a version that "
                    f"PyTorch {torch.__version__} cannot load"
                ) from error
            finally:
                logging.disable(before)
    return model
