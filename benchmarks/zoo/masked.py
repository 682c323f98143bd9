"""Z2: `Masked` on a moving box, over `optimize`."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

import skimconv as sc
from benchmarks.case import Layout
from benchmarks.devices import current
from benchmarks.timing import Budget
from benchmarks.zoo.measure import (
    Calls,
    Samples,
    capture_warnings,
    check_elements,
    checked_peers,
    fastest,
    race,
)
from benchmarks.zoo.needed_work import needed_shares
from benchmarks.zoo.networks import NETWORKS, SMALL_UNET, Network
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.outputs import tensors_of
from benchmarks.zoo.peers import PEERS, laid_out
from benchmarks.zoo.targets import Target

OPTIMIZE, SMALL, LARGE, WHOLE = "optimize", "box of 10%", "box of 90%", "all true"
# Where a box lies, as shares of the room that it has down and across.
PLACES = (0.1, 0.35), (0.65, 0.9), (0.35, 0.6), (0.9, 0.15)
_NEVER_SLOWER = 1.07
_HD = 1088, 1920
_LAYOUT = Layout.CHANNELS_LAST


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def _backbone(model: nn.Module) -> nn.Module:
    return model.get_submodule("backbone")


@dataclass(frozen=True)
class MaskedCase:
    network: Network
    size: tuple[int, int]
    strides: tuple[int, ...] = (1,)  # of the output's map, or of those that it flattens and joins
    part: Callable[[nn.Module], nn.Module] | None = None
    meets_peers: bool = False

    def build(self) -> nn.Module:
        model = self.network.build()
        return self.part(model).eval() if self.part else model

    def box(self, share: float, place: tuple[float, float]) -> Tensor:
        """The output's positions whose centres lie in a box of the picture's own proportions."""
        side, maps = math.sqrt(share), []
        for stride in self.strides:
            rows, columns = (
                _centres_within(length // stride, where * (1 - side), side)
                for length, where in zip(self.size, place, strict=True)
            )
            maps.append(rows[:, None] & columns)
        return maps[0] if len(maps) == 1 else torch.cat([each.flatten() for each in maps])


def _centres_within(count: int, start: float, length: float) -> Tensor:
    centres = (torch.arange(count) + 0.5) / count
    return (centres >= start) & (centres < start + length)


MASKED_CASES = {
    "unet": MaskedCase(NETWORKS["unet"], _HD),
    "deeplab": MaskedCase(NETWORKS["deeplab"], _HD, (8,), _backbone),
    "yolo": MaskedCase(NETWORKS["yolo"], _HD, (8, 16, 32), _FirstOutput),
    "yolo384": MaskedCase(NETWORKS["yolo"], (384, 640), (8, 16, 32), _FirstOutput),
    "small": MaskedCase(SMALL_UNET, (432, 768), meets_peers=True),
}


@dataclass(frozen=True)
class MaskedOutcome(Outcome):
    samples: Samples  # each of the small box is a mean over its places
    needed_share: float

    def lines(self) -> Iterator[Line]:
        ours = {side: fastest(self.samples, side) for side in (OPTIMIZE, SMALL, LARGE, WHOLE)}
        peer = fastest(self.samples, *PEERS) if self.samples.keys() & PEERS else None
        yield {
            "s": self.needed_share,
            **{f"{side} ms": 1e3 * seconds for side, seconds in ours.items()},
            "best peer ms": peer and 1e3 * peer,
            f"{SMALL} over best peer": peer and ours[SMALL] / peer,
        }

    def targets(self, case: str) -> Iterator[Target]:
        s = self.needed_share
        for side, must, goal in (
            (SMALL, s / 0.7 + 0.05, s / 0.9 + 0.02),
            (LARGE, _NEVER_SLOWER, None),
            (WHOLE, _NEVER_SLOWER, None),
        ):
            ratio = fastest(self.samples, side) / fastest(self.samples, OPTIMIZE)
            name = f"{case} {side}, time over optimize's"
            yield Target(name, ratio, must, goal, is_ceiling=True, decimals=3)


def measure_masked(case: MaskedCase, budget: Budget) -> MaskedOutcome:
    current().start_torch()
    model = case.build()
    fast, masked = sc.optimize(model), sc.Masked(model)
    picture = case.network.samples((case.network.shape[0], *case.size), 1)
    x = laid_out(picture, _LAYOUT)
    with torch.no_grad():
        result = model(x)
    (expected,) = tensors_of(result)
    out = laid_out(expected, _LAYOUT).clone()
    small, large = ([case.box(share, place) for place in PLACES] for share in (0.1, 0.9))
    whole = torch.ones_like(small[0])

    def mirrored(tensor: Tensor) -> Any:
        return tree_map(lambda _: tensor, result)

    def call_on(mask: Tensor) -> Callable[[], object]:
        return partial(masked, x, mask=mirrored(mask), out=mirrored(out))

    def check(call: Callable[[], object], written: Tensor) -> None:
        torch.neg(expected, out=out)
        call()
        check_elements((out,), (torch.where(written, expected, -expected),))

    in_full = partial(fast, x, out=mirrored(out))
    with capture_warnings() as not_captured:
        # Small boxes first: what a larger mask leaves inside could hide a region left out.
        for mask in *small, large[0], whole:
            check(call_on(mask), mask)
        check(in_full, whole)

    small_calls, large_calls = [*map(call_on, small)], itertools.cycle(map(call_on, large))
    calls: Calls = {
        (OPTIMIZE, _LAYOUT.value): in_full,
        (SMALL, _LAYOUT.value): lambda: [call() for call in small_calls],
        (LARGE, _LAYOUT.value): lambda: next(large_calls)(),  # noqa: PLW0108 - a new one each time
        (WHOLE, _LAYOUT.value): call_on(whole),
    }
    peers, left_out = (
        checked_peers(model, (picture,), (expected,)) if case.meets_peers else ({}, {})
    )
    samples = race(calls | peers, budget)
    samples[SMALL][_LAYOUT.value] = [each / len(small) for each in samples[SMALL][_LAYOUT.value]]
    needed_share = statistics.mean(needed_shares(model, x.shape, small))
    return MaskedOutcome(samples, needed_share, not_captured=not_captured(), left_out=left_out)
