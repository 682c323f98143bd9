"""The user's own model, as the commands name and load it."""

import argparse
import contextlib
import importlib
import io
import itertools
import logging
import operator
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.cli.errors import (
    CommandError,
    check_has_content,
    errors_of_reading,
    errors_of_user_code,
)


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="module:factory, which returns a torch.nn.Module; or a .pt2 file from torch.export",
    )


def load(source: str) -> nn.Module:
    """From `module:factory` or a `.pt2` file, in evaluation mode."""
    if source.lower().endswith(".pt2"):
        return _exported(Path(source))
    if not is_name(source):
        raise CommandError(
            f"MODEL is {source!r}, but must be a .pt2 file or module:factory, such as nets:build "
            "for the function build in nets.py"
        )
    model = _built(source)
    with contextlib.suppress(NotImplementedError):  # An exported module's mode is fixed.
        model.eval()
    return model


def is_name(source: str) -> bool:
    """Whether it has the form `module:name`."""
    module, _, name = source.partition(":")
    return all(word.isidentifier() for word in f"{module}.{name}".split("."))


def imported(source: str, failure: str) -> Any:
    """What `module:name` names. `failure` is the message if the module has no such thing."""
    module_name, _, name = source.partition(":")
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does, but an installed command does not.
    with errors_of_user_code(f"cannot import {module_name}"):
        module = importlib.import_module(module_name)
    with errors_of_user_code(failure):
        return operator.attrgetter(name)(module)


def _built(source: str) -> nn.Module:
    failure = f"cannot build {source}"
    found = imported(source, failure)
    with errors_of_user_code(failure):
        model = found() if callable(found) and not isinstance(found, nn.Module) else found
    if not isinstance(model, nn.Module):
        raise CommandError(
            f"{source} gives an object of type {type(model).__name__}, "
            "but must give a torch.nn.Module"
        )
    return model


def _exported(path: Path) -> nn.Module:
    with errors_of_reading(path):
        check_has_content(path)
        with path.open("rb") as file, _quiet():
            try:
                model: nn.Module = torch.export.load(file).module()
            except Exception as error:
                raise ValueError(
                    "it is damaged, or not from torch.export.save, or from a version that "
                    f"PyTorch {torch.__version__} cannot load"
                ) from error
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback before it raises."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def typical_weight(model: nn.Module) -> Tensor:
    """For the dtype and device that inputs should have."""
    weights = itertools.chain(model.parameters(), model.buffers())
    return next((each for each in weights if each.is_floating_point()), torch.empty(0))


def describe(shapes: Sequence[Sequence[int]]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes)


def dense_result(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    shapes = describe([x.shape for x in inputs])
    with errors_of_user_code(f"the model fails on input of shape {shapes}"), torch.no_grad():
        return model(*(x.clone() for x in inputs))
