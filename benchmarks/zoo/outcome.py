"""What a report needs of a case beyond Z1."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.zoo.targets import Target

Line = dict[str, str | float | None]  # of a table, by heading


@dataclass(frozen=True, kw_only=True)
class Outcome(ABC):
    not_captured: str = ""  # what a wrapper warned of
    left_out: dict[str, str] = field(default_factory=dict)  # the peers' ways, and why

    @abstractmethod
    def lines(self) -> Iterator[Line]: ...

    def targets(self, case: str) -> Iterator[Target]:
        yield from ()
