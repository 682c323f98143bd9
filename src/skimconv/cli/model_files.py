"""Models in files: from `torch.export`, ONNX and `skimconv.save`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import skimconv as sc
from skimconv.cli.errors import (
    CommandError,
    check_has_content,
    errors_of_reading,
    errors_of_user_code,
    require_extra,
)
from skimconv.cli.signatures import Input, Signature
from skimconv.compiler.onnx.model import OnnxModel
from skimconv.compiler.saving.calls import call_of
from skimconv.compiler.saving.model import SavedModel
from skimconv.compiler.structure import precision_of, split_arguments
from skimconv.models.wrapper import Wrapper


def exported(path: Path) -> nn.Module:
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


def onnx(path: Path) -> tuple[OnnxModel, Signature]:
    require_extra("onnx")
    model: OnnxModel = _read(sc.load_onnx, path)
    return model, tuple(map(Input, model.input_shapes, model.input_dtypes))


def saved(path: Path) -> tuple[Wrapper, list[Signature]]:
    """With those of its calls that a command can make: of tensors alone, by position."""
    wrapper: Wrapper = _read(sc.load, path)
    assert isinstance(wrapper._model, SavedModel)
    calls, signatures = wrapper._model.calls(), []
    for call in calls:
        marks, arguments = split_arguments([torch.empty(0)] * len(call.shapes), {})
        plain = call_of(precision_of(marks), marks, arguments)
        if (call.arguments, call.precision) == (plain.arguments, plain.precision):
            pairs = zip(call.shapes, call.dtypes, strict=True)
            signatures.append(tuple(Input(*pair, call.is_general) for pair in pairs))
    if not signatures:
        raise CommandError(
            f"{path} takes {calls[0]}, but a command passes only tensors, by position and "
            "without autocast: use it from Python"
        )
    return wrapper, signatures


def _read(load: Callable[[Path], Any], path: Path) -> Any:
    with errors_of_reading(path):
        check_has_content(path)
        path.open("rb").close()
    with errors_of_user_code(f"cannot load {path}"):
        try:
            return load(path)
        except ValueError as error:  # which names the file
            raise CommandError(str(error)) from error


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
