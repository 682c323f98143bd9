"""The table of operators, each of which is described by the signature of its function.

Inputs come by position and attributes by name, so an attribute that a later opset made an input
is one parameter. The annotation says how an input arrives: a `Tensor` as one, an `Operand` as it
is, and anything else as Python's numbers. A `Literal` lists the supported values of an attribute.
Three names are filled in by the caller: `opset`, `outputs` (their number) and `place`.
"""

import enum
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from skimconv.compiler.onnx.graph import Node
from skimconv.compiler.onnx.values import HOST, Array, Operand, Place, is_on_host, to_host
from skimconv.core import private

Function = TypeVar("Function", bound=Callable[..., Any])
_SUPPLIED = {"opset", "outputs", "place"}


class Form(enum.Enum):
    TENSOR, OPERAND, NUMBERS = enum.auto(), enum.auto(), enum.auto()


class Operator(NamedTuple):
    function: Callable[..., Any]
    forms: tuple[Form, ...]
    is_variadic: bool  # then the last form repeats
    attributes: Mapping[str, tuple[Any, ...] | None]  # with their supported values, if not all
    supplied: frozenset[str]
    most_outputs: int | None

    def form(self, position: int) -> Form:
        return self.forms[min(position, len(self.forms) - 1)]

    def __call__(self, node: Node, inputs: Sequence[Any], opset: int, place: Place) -> Any:
        """Its result stays on the host if all its inputs are there."""
        if inputs and all(map(is_on_host, inputs)):
            return self._on_host(node, inputs, opset)
        return self.apply(node, inputs, opset, place)

    @private.eager
    def _on_host(self, node: Node, inputs: Sequence[Any], opset: int) -> Any:
        with (
            private.without_function_modes(),
            private.without_dispatch_modes(),
            private.without_autocast(),
        ):
            return to_host(self.apply(node, inputs, opset, HOST))

    def apply(self, node: Node, inputs: Sequence[Any], opset: int, place: Place) -> Any:
        arguments = [_as(self.form(at), value, place) for at, value in enumerate(inputs)]
        known = {"opset": opset, "outputs": len(node.outputs), "place": place}
        supplied = {name: known[name] for name in self.supplied}
        return self.function(*arguments, **node.attributes, **supplied)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, outputs: int | None = 1) -> Callable[[Function], Function]:
    """Enters a function. It returns a tuple for several outputs, and a list for a sequence."""

    def enter(function: Function) -> Function:
        everything = inspect.signature(function).parameters
        parameters = [each for name, each in everything.items() if name not in _SUPPLIED]
        forms = [_form(each.annotation) for each in parameters if each.kind != each.KEYWORD_ONLY]
        is_variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)
        attributes = {each.name: _choices(each.annotation) for each in parameters}
        supplied = frozenset(_SUPPLIED & everything.keys())
        for name in names:
            OPERATORS[name] = Operator(
                function, tuple(forms), is_variadic, attributes, supplied, outputs
            )
        return function

    return enter


def _form(annotation: Any) -> Form:
    kinds = {annotation, *typing.get_args(annotation)}
    if Array in kinds or Operand in kinds:
        return Form.OPERAND
    return Form.TENSOR if Tensor in kinds else Form.NUMBERS


def _choices(annotation: Any) -> tuple[Any, ...] | None:
    return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else None


def _as(form: Form, value: Any, place: Place) -> Any:
    if value is None or form is Form.OPERAND:
        return value
    return place.tensor(value) if form is Form.TENSOR else value.tolist()


def widened(x: Tensor) -> Tensor:
    """In at least float32."""
    return cast(x, torch.promote_types(x.dtype, torch.float32))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even an idle `Tensor.to` would tie a capture to one size."""
    return x if x.dtype == dtype else x.to(dtype)


def axis_of(axis: int, rank: int) -> int:
    """Counted from the first."""
    if not -rank <= axis < rank:
        raise ValueError(f"it names the axis {axis}, but there are only {rank}")
    return axis % rank
