"""The calls that a saved graph serves."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.compiler.saving import fields, typed
from skimconv.compiler.saving.literals import DTYPES, encoded
from skimconv.compiler.structure import Precision, Structure


class Call(NamedTuple):
    arguments: str  # as JSON, with a mark for each tensor
    precision: str
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    is_general: bool = False  # whether other sizes with as many axes will do

    @classmethod
    def of(
        cls,
        precision: Precision,
        arguments: Structure,
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[Sequence[int]],
    ) -> "Call":
        mark = torch.empty(0)
        positional, named = arguments.filled([mark] * len(shapes))
        marked = encoded([[*positional], named], lambda x: {"input": None} if x is mark else None)
        default, casts = precision
        text = " with autocast to ".join(map(_name, [default, *dict.fromkeys(filter(None, casts))]))
        return cls(json.dumps(marked), text, (*dtypes,), (*map(tuple, shapes),))

    @classmethod
    def read(cls, found: Any) -> "Call":
        kinds = {"arguments": list, "precision": str, "inputs": list, "any_size": bool}
        arguments, precision, inputs, is_general = fields(found, "a call", **kinds)
        pairs = [fields(each, "an input", dtype=str, shape=list) for each in inputs]
        if unknown := [dtype[:20] for dtype, _ in pairs if dtype not in DTYPES]:
            raise ValueError(f"an input has the unknown dtype {unknown[0]!r}")
        shapes = [tuple(typed(size, int, "a size") for size in shape) for _, shape in pairs]
        dtypes = [DTYPES[dtype] for dtype, _ in pairs]
        return cls(json.dumps(arguments), precision, (*dtypes,), (*shapes,), is_general)

    def described(self) -> dict[str, Any]:
        pairs = zip(self.dtypes, self.shapes, strict=True)
        inputs = [{"dtype": _name(dtype), "shape": [*shape]} for dtype, shape in pairs]
        call = {"arguments": json.loads(self.arguments), "precision": self.precision}
        return {"call": call | {"inputs": inputs, "any_size": self.is_general}}

    def serves(self, other: "Call") -> bool:
        measure: Any = len if self.is_general else tuple
        is_alike = [*map(measure, self.shapes)] == [*map(measure, other.shapes)]
        return is_alike and self[:3] == other[:3]

    def __str__(self) -> str:
        shapes = (f"of {len(each)} axes" if self.is_general else [*each] for each in self.shapes)
        inputs = " and ".join(map("{} {}".format, map(_name, self.dtypes), shapes))
        is_plain = json.loads(self.arguments) == [
            [{"input": None}] * len(self.shapes),
            {"dict": []},
        ]
        notes = [] if is_plain else [f"as ({_spelled(self.arguments)[:200]})"]
        notes += [] if self.precision == "float32" else [f"under {self.precision[:80]}"]
        return " ".join([inputs or "no tensors", *notes])


def call_of(precision: Precision, inputs: Sequence[Tensor], arguments: Structure) -> Call:
    return Call.of(precision, arguments, [x.dtype for x in inputs], [x.shape for x in inputs])


def _spelled(arguments: str) -> str:
    """Nearly as in a call. A file may hold anything."""
    match json.loads(arguments):
        case [[*given], {"dict": [*pairs]}] if all(type(x) is list and len(x) == 2 for x in pairs):
            named = (f"{name}={json.dumps(each)}" for name, each in pairs)
            arguments = ", ".join([*map(json.dumps, given), *named])
    return arguments.replace('{"input": null}', "tensor")


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
