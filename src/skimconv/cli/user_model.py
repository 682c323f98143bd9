"""The user's own model, as the commands name and load it."""

import argparse
import contextlib
import importlib
import itertools
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import skimconv as sc
from skimconv.cli import model_files, signatures
from skimconv.cli.errors import CommandError, errors_of_reading, errors_of_user_code, warn
from skimconv.cli.signatures import Signature
from skimconv.models.wrapper import Wrapper

_KINDS = (
    "a .onnx file, a file from skimconv.save, a .pt2 file or module:factory, such as nets:build "
    "for the function build in nets.py"
)
_NEEDS_A_FACTORY = ".py", ".pt", ".pth"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .onnx file; a file from skimconv.save; a .pt2 file from torch.export; or "
        "module:factory, which returns a torch.nn.Module",
    )
    parser.add_argument(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="the wrappers' exact=True (default: a saved wrapper's own, or else off)",
    )
    parser.add_argument(
        "--no-layer-thresholds", action="store_true", help="leave out those of a saved Stream"
    )


@dataclass(frozen=True)
class UserModel:
    source: str
    module: nn.Module  # in evaluation mode
    signatures: Sequence[Signature] = ()  # where its file has them
    saved: Wrapper | None = None  # around `module`, if the file held one

    def is_exact(self, args: argparse.Namespace) -> bool:
        own = self.saved is not None and self.saved._exact
        return own if args.exact is None else bool(args.exact)

    def stream(self, args: argparse.Namespace) -> sc.Stream:
        """With the settings of a saved one."""
        stream = sc.Stream(self.module, exact=self.is_exact(args))
        if isinstance(self.saved, sc.Stream):
            stream.threshold, stream.tolerance = self.saved.threshold, self.saved.tolerance
            if not args.no_layer_thresholds:
                stream.layer_thresholds = self.saved.layer_thresholds
        return stream

    def typical_weight(self) -> Tensor:
        """For the dtype and device that inputs should have, where no signature says."""
        weights = itertools.chain(self.module.parameters(), self.module.buffers())
        return next((each for each in weights if each.is_floating_point()), torch.empty(0))

    def signature_for(self, shapes: Sequence[Sequence[int]]) -> Signature | None:
        """An ONNX graph can often compute other sizes than it declares, so it may try them."""
        if not self.signatures:
            return None
        if fitting := [each for each in self.signatures if signatures.takes(each, shapes)]:
            return fitting[0]
        if self.saved is None and len(self.signatures[0]) == len(shapes):
            return self.signatures[0]
        raise CommandError(f"{self.what_it_takes()}, but the input is {describe(shapes)}")

    def what_it_takes(self) -> str:
        return f"{self.source} takes {signatures.describe(*self.signatures)}"

    def dense_result(self, inputs: Sequence[Tensor]) -> Any:
        shapes = [x.shape for x in inputs]
        signature, given = self.signature_for(shapes), f"input of shape {describe(shapes)}"
        who = "the model" if signature is None else f"{self.what_it_takes()}, and"
        with errors_of_user_code(f"{who} fails on {given}"), torch.no_grad():
            result = self.module(*(x.clone() for x in inputs))
        if signature is not None and not signatures.takes(signature, shapes):
            warn(f"{self.what_it_takes()}, so its results on {given} may be meaningless")
        return result


def load(source: str) -> UserModel:
    path = Path(source)
    suffix = path.suffix.lower()
    if _is_exported(source):
        return UserModel(source, model_files.exported(path))
    if is_name(source):
        return UserModel(source, _built(source))
    if suffix == ".onnx":
        module, signature = model_files.onnx(path)
        return UserModel(source, module, [signature])
    with errors_of_reading(path):
        if suffix != ".safetensors" and not path.is_file():
            raise CommandError(f"MODEL is {source!r}, which is no file, but must be {_KINDS}")
    try:
        wrapper, calls = model_files.saved(path)
    except CommandError as error:
        if suffix in _NEEDS_A_FACTORY:
            raise CommandError(f"{error}. MODEL must be {_KINDS}") from error
        raise
    return UserModel(source, wrapper._model, calls, wrapper)


def names_its_inputs(source: str) -> bool:
    """Whether `load` will give signatures."""
    return not (_is_exported(source) or is_name(source))


def _is_exported(source: str) -> bool:
    return source.lower().endswith(".pt2")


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
    with contextlib.suppress(NotImplementedError):  # An exported module's mode is fixed.
        model.eval()
    return model


def describe(shapes: Sequence[Sequence[int]]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes)
