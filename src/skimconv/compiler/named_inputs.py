"""Modules whose inputs have the names that an ONNX file gave them."""

from typing import Any

from torch import nn

from skimconv.core import private

# What callers of other runtimes pass.
_ADVICE = {
    "ndarray": ": convert it with torch.from_numpy",
    "dict": ": pass several as model(**inputs)",
    "list": ": pass several as model(*inputs)",
}


def advice_for(kind: str) -> str:
    """The end of a message on an input of this type, which should have been a tensor."""
    return _ADVICE.get(kind, "")


class NamedInputs(nn.Module):
    def by_position(self, positional: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """So that one capture serves both ways to call it. A hook could tell them apart."""
        rest = vars(self).get("input_names", ())[len(positional) :]
        if named.keys() != {*rest} or private.has_forward_hooks(self):
            return positional, named
        return (*positional, *map(named.__getitem__, rest)), {}
