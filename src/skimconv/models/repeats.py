"""Spares a model that cannot be captured whole its own code, while its frames stay as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.compiler.capture.state import State
from skimconv.compiler.structure import Structure, is_ordinary, split
from skimconv.models.parts import ties
from skimconv.nn.pruning import generator_states


def _draws() -> object:
    return generator_states(), torch.get_rng_state().numpy().tobytes()


class Repeats:
    """The code is trusted once it has twice given the same, and changed nothing in sight."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: tuple[list[Tensor], Structure] | None = None
        self._is_trusted = self._is_hopeless = False

    def forget(self) -> None:
        self._kept, self._is_trusted = None, False

    def result(self, run: Callable[[], Any]) -> Any:
        """For the same inputs as in every call since `forget`."""
        if self._is_trusted and self._kept is not None:
            return self._kept[1].filled([each.clone() for each in self._kept[0]])
        if self._is_hopeless:
            return run()
        state, draws = State(self._model), _draws()
        tensors, structure = split(result := run())
        is_plain = structure.foreign is None and all(is_ordinary(y) and y.is_cpu for y in tensors)
        is_pure = state.difference(State(self._model)) is None and draws == _draws()
        if not (is_plain and is_pure) or ties(self._model):
            self._is_hopeless = True
        elif self._kept is None:
            self._kept = [each.clone() for each in tensors], structure
        else:
            is_same = structure.is_same(self._kept[1])
            self._is_trusted = is_same and all(map(torch.equal, tensors, self._kept[0]))
            self._is_hopeless = not self._is_trusted
        return result
