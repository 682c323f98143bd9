"""`Choice`, among made-up algorithms."""

import math
from types import SimpleNamespace

import pytest

from skimconv.core.machine import AVX2
from skimconv.core.plan import Choice, Cost, Plan
from skimconv.core.problem import Problem


class Job(Problem):
    pass


class Fake:
    """Its own units of work are `coarseness` times the region's share."""

    def __init__(self, name, cost, coarseness=1, solves=Job):
        self.name, self.cost, self.coarseness, self.solves = name, cost, coarseness, solves
        self.estimated = self.prepared = self.counted = 0

    def estimate(self, problem, machine):
        self.estimated += 1
        return self.cost

    def prepare(self, problem, machine):
        self.prepared += 1
        return self

    def share(self, inputs, region):
        self.counted += 1
        return min(self.coarseness * region.share, 1)

    def run(self, inputs, out, region):
        return self.name, inputs, out, region


def among(*algorithms):
    return Choice(Job(), AVX2, algorithms)


def region(share):
    return SimpleNamespace(share=share)


def winner(choice, share):
    return choice.run(None, None, region(share))[0]


def test_only_algorithms_that_apply_compete():
    foreign, good = Fake("foreign", Cost.flat(0), solves=int), Fake("good", Cost.flat(3))
    choice = among(foreign, Fake("unfit", None), good)
    assert (list(choice.costs), choice.seconds) == ([good], 3)
    assert foreign.estimated == 0
    assert among(foreign).seconds == math.inf


def test_only_the_cheapest_is_prepared_and_only_once():
    slow, fast = Fake("slow", Cost(2, 0, 2)), Fake("fast", Cost(1, 9, 9))
    choice = among(slow, fast)
    assert fast.prepared == 0
    for _ in range(2):
        assert choice.run("inputs", "out") == ("fast", "inputs", "out", None)
    assert (slow.prepared, fast.prepared, fast.estimated) == (0, 1, 1)


@pytest.mark.parametrize(
    ("share", "name"), [(0, "sparse"), (0.3, "sparse"), (0.5, "dense"), (0.99, "dense")]
)
def test_each_call_takes_the_cheapest_for_its_region(share, name):
    choice = among(Fake("dense", Cost.flat(5)), Fake("sparse", Cost(10, 1, 10)))
    winner(choice, 1 - share)
    assert choice.run("inputs", "out", given := region(share)) == (name, "inputs", "out", given)


def test_a_full_region_is_a_call_without_one():
    choice = among(Fake("whole", Cost(1, 5, 5)), Fake("masked", Cost(2, 0, 2)))
    assert choice.run(None, None, region(1)) == ("whole", None, None, None)


def test_a_count_that_stays_on_the_device_keeps_the_region():
    given = region(None)
    assert among(Fake("only", Cost(1, 0, 1))).run(None, None, given)[3] is given


def test_no_mask_is_counted_for_an_algorithm_that_always_wins():
    choice, without_share = among(Fake("sparse", Cost(3, 2, 1)), Fake("dense", Cost.flat(1))), ()
    assert choice.run(None, None, without_share) == ("dense", None, None, without_share)


@pytest.mark.parametrize(("coarseness", "name"), [(1.5, "tiles"), (4, "pixels")])
def test_a_plan_is_charged_for_its_own_units(coarseness, name):
    choice = among(Fake("pixels", Cost(2, 0, 2)), Fake("tiles", Cost(1, 0, 1), coarseness))
    assert winner(choice, 0.2) == name


def test_units_are_not_counted_without_a_chance_or_a_rival():
    hopeless, alone = Fake("hopeless", Cost(9, 0, 9)), Fake("alone", Cost(1, 0, 1))
    assert winner(among(hopeless, Fake("good", Cost(1, 0, 1), 2)), 0.2) == "good"
    assert winner(among(alone), 0.2) == "alone"
    assert hopeless.prepared == hopeless.counted == alone.counted == 0


@pytest.mark.parametrize("cost", [Cost(1, 0, 1), Cost.flat(1), Cost.flat(math.inf)], ids=str)
def test_the_first_of_equals_wins_even_as_a_last_resort(cost):
    choice = among(Fake("first", cost), Fake("second", cost))
    assert choice.whole.name == winner(choice, 0.5) == "first"


def test_an_algorithm_built_on_another_is_named_and_priced_by_it():
    class Behind(Plan):
        name, solves = "behind({0.name})", Job

        @staticmethod
        def estimate(problem, machine, inner):
            return inner.estimate(problem, machine).plus(1)

        def __init__(self, problem, machine, inner):
            super().__init__(problem, machine)
            self.inner = inner

    slow, fast = Fake("slow", Cost.flat(9)), Fake("fast", Cost(4, 1, 3))
    choice = among(Behind.using(slow), Behind.using(fast))
    assert list(choice.costs.values()) == [Cost(10, 10, 0), Cost(5, 2, 3)]
    assert (choice.whole.name, choice.whole.inner) == ("behind(fast)", fast)
