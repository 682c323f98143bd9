"""Modules whose inputs have the names that an ONNX file gave them."""

from typing import Any

from torch import nn

from skimconv.core import private


class NamedInputs(nn.Module):
    def by_position(self, positional: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """So that one capture serves both ways to call it. A hook could tell them apart."""
        rest = vars(self).get("input_names", ())[len(positional) :]
        if named.keys() != {*rest} or self.has_hooks:
            return positional, named
        return (*positional, *map(named.__getitem__, rest)), {}

    @property
    def has_hooks(self) -> bool:
        return bool(private.forward_pre_hooks_of(self) or private.forward_hooks_of(self))
