"""Forcing one algorithm by its whole name, also where another plan chooses it as a part."""

import contextlib
import dataclasses
from unittest import mock

import pytest

from skimconv.core.plan import Choice
from skimconv.jit.target import TARGETS
from support.algorithms import preferring


@contextlib.contextmanager
def forcing(*names):
    """Every choice has only the first of these that applies, if any does. Padding is ignored.

    `preferring` would leave open a channels-last copy, and who computes an input's gradient.
    """
    original = Choice.__init__

    def narrowed(self, *arguments):
        original(self, *arguments)
        for name in names:
            if found := [each for each in self.costs if each.name in (name, f"padded({name})")]:
                self.costs = {each: self.costs[each] for each in found}
                return

    with preferring(), mock.patch.object(Choice, "__init__", narrowed):  # with fresh selectors
        yield


each_tile = pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            target.on_host()._replace(machine=dataclasses.replace(target.machine, tiles=(tile,))),
            id=f"{target.machine.name}-{tile.rows}x{tile.vectors}",
        )
        for target in TARGETS
        for tile in target.machine.tiles
    ],
)
