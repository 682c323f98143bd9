"""The kernel that runs a chain: every thread walks the same records, and so meets every barrier.

Records never change while it runs. A thread completes a launch's arguments on its own stack.
"""

import math
from enum import IntEnum

from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.threads import SEAT_WORDS, Barrier, Header
from skimconv.jit.types import BOOL, F64, I8, I32, I64
from skimconv.jit.values import Value, intrinsic, maximum

MOST_WORDS = 256  # of a launch
LEVEL_BITS = 4  # a count is rounded up to these and a leading one, to find its split in a table
OPTION_WORDS = 7  # its first record, the least count, its seconds, and two counters with rates


class Record(IntEnum):
    """The first word of one. The second is the address of the next."""

    JUMP = 0
    PAUSE = 1
    # Then the kernel, its words and their number, the moving addresses and their number, and for a
    # counted one its counter, the places of the count and a level's words, their number and levels.
    LAUNCH = 2
    BRANCH = 3  # then its counter, its options and their number, and where to note the choice


def level_bounds(most: int) -> list[int]:
    """The largest count of each level."""
    bounds, bound = [], 0
    while bound < most:
        bound += 1 << max(bound.bit_length() - LEVEL_BITS - 1, 0)
        bounds.append(min(bound, most))
    return bounds


def _level(count: Value) -> Value:
    dropped = maximum(63 - LEVEL_BITS - intrinsic("ctlz", count - 1, flag="false"), 0)
    return (dropped << LEVEL_BITS) + ((count - 1) >> dropped)


def _words(address: Value) -> Pointer:
    return Pointer.at(address, I64)


def _completed(b: Builder, record: Pointer, arguments: Pointer) -> Value:
    """Fill in the arguments, but for their seats, and say whether there is any task."""
    given, moving, addresses = _words(record[3]), _words(record[5]), b.pointer("addresses", I64)
    with b.loop(record[4]) as word:
        arguments[word] = given[word]
    with b.span(0, record[6] * 3, 3) as at:
        arguments[moving[at]] = addresses[moving[at + 1]] + moving[at + 2]
    with b.when(record[7] != 0):
        count, places, size = _words(record[7])[0], _words(record[8]), record[9]
        arguments[places[0]] = count
        with b.when(count != 0), b.loop(size) as word:
            arguments[places[1 + word]] = _words(record[10])[_level(count) * size + word]
    for own in Header.TEAM, Header.THREAD_NUMBER, Header.SCRATCH, Header.SCRATCH_BYTES_PER_THREAD:
        arguments[own.value] = b.header(own)
    return arguments[Header.TASKS.value] != 0


def _chosen(b: Builder, record: Pointer) -> Value:
    """The record that follows a branch."""
    following, least, taken = b.variable(record[1]), b.variable(math.inf, F64), b.variable(0)
    with b.loop(record[4]) as number:
        option = _words(record[3]) + number * OPTION_WORDS
        seconds = option.view(F64)[2]
        for term in 3, 5:
            seconds = seconds + _words(option[term])[0].to(F64) * option.view(F64)[term + 1]
        with b.when((_words(record[2])[0] >= option[1]) & (seconds < least)):
            following.set(option[0])
            least.set(seconds)
            taken.set(number + 1)
    note = Pointer.at(record[5], F64)
    with b.when(note.is_given & (taken != 0) & (b.seat == 0)):
        note[0], note[1] = taken.to(F64), least
    return following.get()


def _run(b: Builder, record: Pointer, arguments: Pointer, seats: Pointer) -> None:
    arguments[Header.SEATS.value] = seats.address
    b.code.do(f"call void {Pointer.at(record[2], I8).name}(ptr {arguments.name})")


def _clear(b: Builder, seats: Pointer, size: Value | int) -> None:
    with b.span(0, size, SEAT_WORDS) as word:
        seats.store(word, b.constant(I64 * 2, 0))


@kernel
def walk(b: Builder) -> None:
    """From record `first` to `last` or a pause, whose address it leaves in `reached`.

    `seats` has room for two launches, which take turns, so that one is cleared while the other
    runs. `wait`, `identify` and `location` are the team's `Barrier`; a lone thread has none.

    At a launch of one task the first thread goes on alone, until it tells the others where they are
    needed again. So the index work between two layers costs one barrier, and stays in one cache.
    """
    wait, identify, location = (b.pointer(name, I8) for name in Barrier._fields)
    seats, reached = b.pointer("seats", I64), b.pointer("reached", I64)
    at, last, turn = b.variable(b.integer("first")), b.integer("last"), b.variable(0)
    arguments, size = b.stack(I64, MOST_WORDS), (b.header(Header.TEAM) + 1) * SEAT_WORDS
    own_seats, is_ahead = b.stack(I64, 2 * SEAT_WORDS), b.variable(0, BOOL)
    identity = b.variable(0, I32)
    with b.when(identify.is_given):
        call = f"call i32 {identify.name}(ptr {location.name})"
        identity.set(Value(b.code, I32, b.code.define(call)))

    def meet() -> None:
        with b.when(wait.is_given):
            b.code.do(f"call void {wait.name}(ptr {location.name}, {identity.get().typed})")

    def wait_for_the_others(address: Value) -> None:
        with b.when(is_ahead):
            reached[0] = address
            meet()
            is_ahead.set(0)

    with b.repeat() as loop:
        record = _words(at.get())
        loop.only_while(at != last)
        loop.only_while(record[0] != Record.PAUSE.value)
        at.set(record[1])
        with b.when(record[0] == Record.BRANCH.value):
            at.set(_chosen(b, record))
        with b.when(record[0] == Record.LAUNCH.value), b.when(_completed(b, record, arguments)):
            is_for_one = wait.is_given & (arguments[Header.TASKS.value] == 1)
            with b.when(is_for_one & (b.seat == 0)):
                arguments[Header.TEAM.value], arguments[Header.THREAD_NUMBER.value] = 1, 0
                _clear(b, own_seats, 2 * SEAT_WORDS)
                _run(b, record, arguments, own_seats)
                is_ahead.set(1)
            with b.when(is_for_one & (b.seat != 0)):
                meet()
                at.set(reached[0])
            with b.when(~is_for_one):
                wait_for_the_others(record.address)
                _run(b, record, arguments, shared := seats + turn * size)
                meet()
                with b.when(b.seat == 0):
                    _clear(b, shared, size)
                turn.set(1 - turn)
    wait_for_the_others(at.get())
    reached[0] = at


@kernel
def walk_apart(b: Builder) -> None:
    """Each task is a whole `walk` by one thread, with its own `count` of the `addresses`.

    `walks` has the arguments for each seat, in which those addresses have the `place`.
    """
    function, addresses = b.pointer("walk", I8), b.pointer("addresses", I64)
    own, seats = _words(b.pointer("walks", I64)[b.seat]), b.stack(I64, 2 * SEAT_WORDS)
    own[Header.TEAM.value], own[Header.SEATS.value] = 1, seats.address
    own[Header.SCRATCH.value] = b.scratch("scratch", I8).address
    with b.tasks() as task:
        own[b.integer("place")] = (addresses + task * b.integer("count")).address
        _clear(b, seats, 2 * SEAT_WORDS)
        b.code.do(f"call void {function.name}(ptr {own.name})")
