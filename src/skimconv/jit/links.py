"""What a chain is made of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from skimconv.jit.kernel import Launch

# From a count of rows, or a slightly larger one: the tasks, and the arguments that follow from it.
Split: TypeAlias = Callable[[int], tuple[int, dict[str, int]]]


class Counted(NamedTuple):
    """For a launch's tasks, where an earlier link counts its rows. With none it is left out."""

    counter: Tensor  # int64 [1], which no later link changes
    most: int
    split: Split
    name: str  # of the argument that gets the count


class Option(NamedTuple):
    """It takes `seconds`, and for each of up to two `terms` its counter times its rate."""

    links: Sequence["Link"]
    seconds: float = 0.0
    terms: Sequence[tuple[Tensor, float]] = ()
    least: int = 1  # of the branch's counter, for this option to apply


class Branch(NamedTuple):
    """Runs the quickest option that applies, if any does. Its counters must not change later."""

    counter: Tensor
    options: Sequence[Option]
    taken: Tensor | None = None  # float64 [2]: the option's number from 1 on, and its seconds


class Call(NamedTuple):
    """Leaves the parallel region for Python."""

    function: Callable[[], None]


class Deferred(NamedTuple):
    """Links that are made when they are first reached, so that nothing compiles in vain."""

    make: Callable[[], Sequence["Link"]]


Link: TypeAlias = tuple[Launch, int | Counted] | Branch | Call | Deferred
