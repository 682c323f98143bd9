"""What an ONNX file declares of its inputs and outputs, which a saved model keeps."""

from typing import Any

from torch import nn

from skimconv.compiler.named_inputs import NamedInputs
from skimconv.compiler.saving import fields, typed
from skimconv.compiler.saving.literals import DTYPES
from skimconv.core import private


def described(model: nn.Module) -> dict[str, Any] | None:
    """None for any other model, and for one whose hooks may change what it takes or gives."""
    if not isinstance(model, NamedInputs) or "input_names" not in vars(model):
        return None
    if private.has_forward_hooks(model):
        return None
    own: Any = model
    each = zip(own.input_names, own.input_shapes, own.input_dtypes, strict=True)
    inputs = [
        {"name": name, "shape": shape, "dtype": str(dtype).removeprefix("torch.")}
        for name, shape, dtype in each
    ]
    return {"inputs": inputs, "outputs": own.output_names}


def attributes(found: Any) -> dict[str, Any]:
    inputs, outputs = fields(found, "what it declares", inputs=list, outputs=list)
    names, shapes, dtypes = [], [], []
    for each in inputs:
        shape = typed(each, dict, "a declared input").pop("shape", None)
        name, dtype = fields(each, "a declared input", name=str, dtype=str)
        if dtype not in DTYPES:
            raise ValueError(f"an input has the unknown dtype {dtype[:20]!r}")
        names.append(name)
        shapes.append(None if shape is None else tuple(map(_size, typed(shape, list, "a shape"))))
        dtypes.append(DTYPES[dtype])
    if len({*names}) < len(names):
        raise ValueError("it declares two inputs with one name")
    return {
        "input_names": tuple(names),
        "input_shapes": tuple(shapes),
        "input_dtypes": tuple(dtypes),
        "output_names": tuple(typed(name, str, "an output's name") for name in outputs),
    }


def _size(found: Any) -> int | None:
    return None if found is None else typed(found, int, "a size")
