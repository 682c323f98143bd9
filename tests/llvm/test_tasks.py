"""How the threads of a launch take seats and tasks, on a stand-in for OpenMP."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from skimconv.jit import threads
from skimconv.jit.threads import SEAT_WORDS, Header
from support.kernels import check_kernel, new_kernel

NUMBERINGS = {"own": lambda number: number, "alike": lambda _: 2, "none": None}
each_numbering = pytest.mark.parametrize("numbering", NUMBERINGS.values(), ids=NUMBERINGS)


@pytest.fixture(scope="module")
def add():
    return new_kernel()


def words_at(address, count):
    return np.array((ctypes.c_int64 * count).from_address(address))


def launch(add, tasks, team, arriving, numbering, mapping=map):
    """Checks that each task ran once. Returns the counters of each seat, and last the tickets."""
    local, counters = threading.local(), []
    callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: numbering(local.number))

    def run(code, arguments, _):
        def member(number):
            local.number = number
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.kernel)(arguments)

        list(mapping(member, arriving))
        header = words_at(arguments, len(Header))
        seats = words_at(int(header[Header.SEATS]), threads.seat_words(int(header[Header.TEAM])))
        counters.append(seats.reshape(-1, SEAT_WORDS))

    address = ctypes.cast(callback, ctypes.c_void_p).value if numbering else 0
    pool = threads.ThreadPool("", run, address, threads.Barrier())
    with mock.patch.multiple(threads, pool=lambda: pool, count=lambda: team):
        check_kernel(add, tasks=tasks)
    return counters[0] if counters else None


def arrivals(team):
    """All in either order, every other, and one alone."""
    return range(team), range(team)[::-1], range(0, team, 2), [0], [team - 1]


@each_numbering
def test_every_task_runs_once_whoever_arrives(numbering, add):
    for team in range(1, 65):
        for tasks in team, team + 1, 7 * team - 3:
            for arriving in arrivals(team):
                launch(add, tasks, team, arriving, numbering)


@each_numbering
@pytest.mark.parametrize("team", [2, 3, 7, 64])
def test_threads_that_run_together(team, numbering, add):
    together = threading.Barrier(team, timeout=60)

    def at_once(member, numbers):
        return pool.map(lambda number: (together.wait(), member(number)), numbers)

    with ThreadPoolExecutor(team) as pool:
        for tasks in team, 200_003:
            counters = launch(add, tasks, team, range(team), numbering, at_once)
            assert counters[:-1, 0].all()
            assert counters[:-1, 1].sum() - tasks <= 3 * team


@each_numbering
@pytest.mark.parametrize("team", [2, 3, 16, 63, 64])
def test_looking_for_seats_and_tasks_is_linear_in_the_team(team, numbering, add):
    for arriving in arrivals(team):
        counters = launch(add, tasks := 5 * team + 2, team, arriving, numbering)
        (claims, takes), (seat_tickets, task_tickets) = counters[:-1, :2].T, counters[-1, :2]
        assert np.count_nonzero(claims) == len(arriving), "two threads shared scratch"
        assert claims.sum() <= 2 * team
        assert seat_tickets <= team
        assert team <= takes.sum() - tasks <= 3 * team  # those that found nothing
        assert task_tickets <= 3 * team


def test_numbered_threads_get_their_own_seats(add):
    counters = launch(add, 40, 8, [6, 1, 3], NUMBERINGS["own"])
    assert counters[:, 0].tolist() == [0, 1, 0, 1, 0, 0, 1, 0, 0]
