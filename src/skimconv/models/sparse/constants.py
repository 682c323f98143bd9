"""What is derived from a snapshot's own tensors, such as packed weights, is derived once."""

import itertools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.aliasing import has_plain_memory
from skimconv.core import private
from skimconv.core.cache import Cache, lazy

T = TypeVar("T")

_MOST_VIEWS = 2  # on average, of each of the model's tensors


class Constants:
    def __init__(self, model: nn.Module, written: Set[torch.UntypedStorage]) -> None:
        """`written` gains whatever the model's code is seen to write to."""
        self._model, self._written = model, written

    @lazy
    def _paths(self) -> dict[torch.UntypedStorage, str]:
        named = itertools.chain(self._model.named_parameters(), self._model.named_buffers())
        return {x.untyped_storage(): path for path, x in named if has_plain_memory(x)}

    @lazy
    def _known(self) -> Cache[Hashable, tuple[list[int], Any]]:
        return Cache(_MOST_VIEWS * len(self._paths) + 8)

    def path_of(self, x: Tensor) -> str | None:
        """Of the parameter or buffer that `x` is a view of."""
        return self._paths.get(x.untyped_storage())

    def derived(self, what: Hashable, tensors: Sequence[Tensor | None], make: Callable[[], T]) -> T:
        """Made anew if one of the tensors is not the model's, or has changed."""
        key, versions = [what], []
        for x in tensors:
            if x is None:
                key.append(None)
                continue
            storage = x.untyped_storage()
            if storage not in self._paths or storage in self._written or x.is_inference():
                return make()
            key.append((storage, x.storage_offset(), x.shape, x.stride(), x.dtype))
            versions.append(private.version_of(x))
        if (known := self._known.get(tuple(key))) is None or known[0] != versions:
            known = self._known.put(tuple(key), (versions, make()))
        value: T = known[1]
        return value
