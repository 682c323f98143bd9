"""A snapshot's own weights, which are packed once unless its code changes them."""

from collections.abc import Hashable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.aliasing import has_plain_memory
from skimconv.core import private
from skimconv.core.cache import Cache, lazy

Packed: TypeAlias = dict[Hashable, Tensor]

_MOST_VIEWS = 2  # on average, of each of the model's tensors


class Weights:
    def __init__(self, model: nn.Module, written: set[torch.UntypedStorage]) -> None:
        """`written` gains whatever the model's code is seen to write to."""
        self._model, self._written = model, written
        self._exposed: set[torch.UntypedStorage] = set()

    @lazy
    def _paths(self) -> dict[torch.UntypedStorage, str]:
        named = *self._model.named_parameters(), *self._model.named_buffers()
        return {x.untyped_storage(): path for path, x in named if has_plain_memory(x)}

    @lazy
    def _known(self) -> Cache[Hashable, tuple[list[int], Packed]]:
        return Cache(_MOST_VIEWS * len(self._paths) + 8)

    def path_of(self, x: Tensor) -> str | None:
        """Of the parameter or buffer that `x` is a view of."""
        return self._paths.get(x.untyped_storage()) if has_plain_memory(x) else None

    def note_exposed(self, x: Tensor) -> None:
        if self.path_of(x) is not None:
            self._exposed.add(x.untyped_storage())

    def packed(self, settings: Hashable, weight: Tensor, bias: Tensor | None) -> Packed | None:
        """Where a kernel may keep what it derives from them; None if they may change unseen."""
        key, versions = [settings], []
        for x in (weight,) if bias is None else (weight, bias):
            storage = x.untyped_storage()
            is_changed = storage in self._written or storage in self._exposed
            if is_changed or storage not in self._paths or x.is_inference():
                return None
            key.append((storage, x.storage_offset(), x.shape, x.stride(), x.dtype))
            versions.append(private.version_of(x))
        if (known := self._known.get(tuple(key))) is None or known[0] != versions:
            known = self._known.put(tuple(key), (versions, {}))
        return known[1]
