"""A chain of launches, apart from the models that record one."""

from array import array

import pytest
import torch

from skimconv.jit.builder import Builder
from skimconv.jit.chain import Chain
from skimconv.jit.kernel import kernel
from skimconv.jit.links import Branch, Call, Counted, Deferred, Option
from skimconv.jit.types import I64
from skimconv.jit.walk import level_bounds
from support.kernels import new_kernel

NO_ADDRESSES = array("q")
add = new_kernel()


def adding(amount, numbers):
    return add(amount).prepare(numbers=numbers), len(numbers)


def zeros(count):
    return torch.zeros(count, dtype=torch.int64)


def test_every_task_of_every_link_runs_once_with_any_team(set_threads):
    numbers = zeros(7)
    run = Chain([[adding(amount, numbers) for amount in (1, 10, 1, 10, 1)]])
    for team in 3, 1, 2:
        set_threads(team)
        run(NO_ADDRESSES)
    assert numbers.tolist() == [69] * 7


def test_sections_run_apart_and_stand_ins_move():
    stand_in, first, second = zeros(3), zeros(3), zeros(3)
    run = Chain([[adding(1, stand_in)], [], [adding(10, stand_in[1:])]], [stand_in])
    run(array("q", [first.data_ptr()]), range(2))
    run(array("q", [second.data_ptr()]), range(1, 3))
    assert [each.tolist() for each in (stand_in, first, second)] == [[0] * 3, [1] * 3, [0, 10, 10]]


def test_a_branch_takes_the_quickest_option_that_applies_and_makes_no_other():
    counter, numbers, taken, made = zeros(1), zeros(1), torch.zeros(2).double(), []

    def option(amount, *cost):
        return Option([Deferred(lambda: made.append(amount) or [adding(amount, numbers)])], *cost)

    options = [option(1, 0.0, [(counter, 1.0)]), option(10, 5.0), option(100, 0.0, (), 9)]
    run = Chain([[Branch(counter, options, taken), adding(1000, numbers)]])
    for count, added, note in (0, 0, [0, 0]), (4, 1, [1, 4]), (6, 10, [2, 5]), (3, 1, [1, 3]):
        counter.fill_(count), numbers.zero_()
        run(NO_ADDRESSES)
        assert (numbers.item(), taken.tolist()) == (1000 + added, note)
    assert made == [1, 10]


@kernel
def report(b: Builder):
    found, (count, bound) = b.pointer("found", I64), b.integers("count bound")
    with b.tasks():
        found[0], found[1] = count, bound


def test_a_counted_link_gets_its_count_and_the_split_of_one_little_larger():
    counter, found, most = zeros(1), zeros(2), 70_001
    counted = Counted(counter, most, lambda bound: (1, {"bound": bound}), "count")
    run = Chain([[(report().prepare(found=found), counted)]])
    for count in {0, most, *(bound + n for bound in level_bounds(most)[:-1] for n in (0, 1))}:
        counter.fill_(count), found.zero_()
        run(NO_ADDRESSES)
        assert found[0] == count <= found[1] <= min(count * 17 / 16, most)


def test_a_chain_survives_an_interrupt_in_python():
    numbers, interrupts = zeros(7), [KeyboardInterrupt] * 2

    def interrupt():
        if interrupts:
            raise interrupts.pop()

    deferred = Deferred(lambda: interrupt() or [adding(10, numbers)])
    run = Chain([[adding(1, numbers), deferred, Call(lambda: numbers.mul_(2))]])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(NO_ADDRESSES)
    numbers.zero_()
    run(NO_ADDRESSES)
    assert numbers.tolist() == [22] * 7


@kernel
def total(b: Builder):
    numbers, found = b.pointer("numbers", I64), b.pointer("found", I64)
    with b.tasks(), b.loop(b.integer("count")) as at:
        found[0] = found[0] + numbers[at]


@pytest.mark.parametrize("team", [1, 2, 5])
def test_links_of_one_task_come_between_the_others_and_steer_them(team, set_threads):
    numbers, counters = zeros(64), zeros(2)
    first, second = (
        (total().prepare(numbers=numbers, found=each, count=64), 1) for each in counters.split(1)
    )
    steered = Branch(counters[:1], [Option([adding(10, numbers)], least=64)])
    run = Chain([[adding(1, numbers), first, adding(5, numbers[:1]), steered, second]])
    set_threads(team)
    for _ in range(300):
        numbers.zero_(), counters.zero_()
        run(NO_ADDRESSES)
        assert counters.tolist() == [64, 64 * 11 + 5]
