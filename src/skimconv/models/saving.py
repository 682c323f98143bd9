"""`save` and `load`."""

import json
import os
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from skimconv.compiler.saving import container, declared, fields, typed, writing
from skimconv.compiler.saving.model import SavedModel, as_value_error
from skimconv.core import private
from skimconv.core.collector import without_collections
from skimconv.models.masked import Masked
from skimconv.models.optimized import Optimized
from skimconv.models.stream import Stream
from skimconv.models.wrapper import Wrapper

_KINDS: dict[str, type[Wrapper]] = {"optimize": Optimized, "Masked": Masked, "Stream": Stream}
_OF_A_STREAM = "threshold", "layer_thresholds", "tolerance"


def save(wrapper: Optimized | Masked | Stream, path: str | os.PathLike[str]) -> None:
    """Write a wrapper as one safetensors file, which `load` opens without the model's code.

    The file holds what the wrapper has captured, so call that first. It serves every size if the
    capture does, and otherwise the sizes of those calls. A stream's held frames are not saved.
    """
    kind = next((name for name, each in _KINDS.items() if type(wrapper) is each), None)
    if kind is None:
        raise TypeError(
            f"wrapper is a {type(wrapper).__name__}, but must be what optimize, Masked or Stream "
            "made, and no subclass: wrap the model, call the wrapper, and save(wrapper, path)"
        )
    path, name = Path(path), type(wrapper._model).__name__
    with wrapper._lock, torch.no_grad(), as_value_error(f"{name} cannot be saved"):
        if private.has_forward_hooks(wrapper):
            raise ValueError("its wrapper has hooks, which are code; put them on the model")
        settings = {"exact": wrapper._exact, "strict": wrapper._strict}
        settings |= {each: getattr(wrapper, each) for each in _OF_A_STREAM if kind == "Stream"}
        graphs, tensors = _contents(wrapper)
        if not wrapper._is_loaded:  # so that whatever is written will load, and run
            SavedModel(_text(graphs), tensors).try_calls()
        description = {"wrapper": kind, "settings": settings, "graphs": graphs}
        if names := declared.described(wrapper._model):
            description["declared"] = names
        container.write(path, _text(description), tensors)


def load(path: str | os.PathLike[str]) -> Any:
    """The wrapper that `save` wrote, of the same kind and with the same settings, on the CPU.

    A file need not be trusted: it holds no code, and one that is damaged or newer than this
    release raises a `ValueError`.
    """
    path = Path(path)
    with (
        as_value_error(f"{path} cannot be loaded"),
        torch.inference_mode(False),
        without_collections(),
    ):
        description, tensors = container.read(path)
        kinds = {"wrapper": str, "settings": dict, "graphs": list}
        found = typed(json.loads(description), dict, "its description")
        names = declared.attributes(found.pop("declared")) if "declared" in found else {}
        kind, settings, graphs = fields(found, "its description", **kinds)
        if kind not in _KINDS:
            raise ValueError(f"its wrapper is {kind[:40]!r}, but must be one of {[*_KINDS]}")
        (model := SavedModel(_text(graphs), tensors)).check()
        vars(model).update(names)
        # Around a stand-in, since a wrapper would copy the weights.
        wrapper = _KINDS[kind](nn.Identity().eval(), **settings)
        wrapper._begin(wrapper._own_state() | {"_model": model})
        return wrapper


def _contents(wrapper: Wrapper) -> tuple[list[Any], list[Tensor]]:
    model, captures = wrapper._model, wrapper._captures
    if isinstance(model, SavedModel):
        model.check()
        graphs, tensors = model.contents()
        return json.loads(graphs), tensors
    if not captures.attempts:
        _capture_as_declared(wrapper)
    if captures.failure:
        raise ValueError(f"it is not captured whole, because {captures.failure}")
    if not (traces := captures.traces()):
        raise ValueError("nothing has been captured yet; call the wrapper first")
    return writing.described(traces, captures.store)


def _capture_as_declared(wrapper: Wrapper) -> None:
    """An ONNX file without dynamic axes says how it will be called."""
    from skimconv.compiler.onnx.model import OnnxModel

    if isinstance(model := wrapper._model, OnnxModel):
        shapes, device = cast("Any", model.input_shapes), next(model.buffers()).device
        if all(each is not None and None not in each for each in shapes):
            pairs = zip(shapes, model.input_dtypes, strict=True)
            inputs = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype in pairs]
            wrapper._captures.failure = wrapper._request(inputs, {}).outcome.failure


def _text(description: object) -> str:
    return json.dumps(description, separators=(",", ":"))
