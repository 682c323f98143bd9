"""The kernel builder: arguments, loops and branches.

A kernel is a Python function of a `Builder` and capitalised compile-time parameters. `with` emits
a run-time loop or branch; an ordinary `for` or `if` runs while building, so it unrolls.

    @kernel
    def scale(b: Builder, DTYPE: Type) -> None:
        x, width = b.pointer("x", DTYPE), b.integer("width")
        with b.tasks() as row, b.loop(width) as column:
            x[row * width + column] *= 2.0

    scale(F32).launch(tasks=len(x), x=x, width=x.shape[1])
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from skimconv.jit.code import Code
from skimconv.jit.memory import Pointer
from skimconv.jit.target import Target
from skimconv.jit.threads import SEAT_WORDS, Header
from skimconv.jit.types import I8, I32, I64, Type
from skimconv.jit.values import Operand, Value, Variable, coerce, constant, minimum


class Kind(Enum):
    INTEGER = auto()
    POINTER = auto()
    SCRATCH = auto()


class Parameter(NamedTuple):
    name: str
    kind: Kind
    element: Type


class Builder:
    """Writes the function that every thread of a launch runs once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.code = Code(target)
        self.parameters: list[Parameter] = []
        self._words = Pointer(self.code, I64, "%arguments")
        self._team, self._seats = self.header(Header.TEAM), self.header(Header.SEATS)
        self.seat = self._claim_seat()
        self._scratch = Pointer.at(self.header(Header.SCRATCH), I8) + (
            self.seat * self.header(Header.SCRATCH_BYTES_PER_THREAD)
        )

    def header(self, word: Header) -> Value:
        return self._words[word.value]

    def _take(self, seat: Value, word: int) -> Value:
        return (Pointer.at(self._seats, I64) + (seat * SEAT_WORDS + word)).take(1)

    def _claim_seat(self) -> Value:
        """A seat is a part of scratch and a run of tasks, and no two threads get the same.

        Where OpenMP numbers its threads, each gets the same seat in every launch. Otherwise they
        draw tickets, so that no seat is tried twice.
        """
        seat, function = self.variable(0), Pointer.at(self.header(Header.THREAD_NUMBER), I8)
        with self.when(function.is_given):
            number = Value(self.code, I32, self.code.define(f"call i32 {function.name}()"))
            seat.set(number.to(I64) % self._team)
        with self.repeat() as loop:
            loop.only_while(self._take(seat.get(), 0) != 0)
            seat.set(self._take(self._team, 0) % self._team)
        return seat.get()

    def _argument(self, name: str, kind: Kind, element: Type) -> Value:
        if (parameter := Parameter(name, kind, element)) not in self.parameters:
            self.parameters.append(parameter)
        return self._words[len(Header) + self.parameters.index(parameter)]

    def integer(self, name: str) -> Value:
        """An argument: a 64-bit integer."""
        return self._argument(name, Kind.INTEGER, I64)

    def integers(self, names: str) -> list[Value]:
        return [self.integer(name) for name in names.split()]

    def pointer(self, name: str, element: Type) -> Pointer:
        """An argument: a tensor's first element, a table of integers, or None."""
        return Pointer.at(self._argument(name, Kind.POINTER, element), element)

    def drain(self) -> None:
        """Streamed stores are ordered by nothing else, not even by the threads' barrier."""
        if self.target.cpu.is_x86:
            self.code.declare("void @llvm.x86.sse.sfence()")
            self.code.do("call void @llvm.x86.sse.sfence()")

    def scratch(self, name: str, element: Type) -> Pointer:
        """Uninitialised memory of this thread, aligned to a cache line; pass its element count."""
        return (self._scratch + self._argument(name, Kind.SCRATCH, element)).view(element)

    def stack(self, element: Type, count: int) -> Pointer:
        """A small array of this thread whose size is known while building."""
        name = self.code.allocate(f"[{count * element.size} x i8], align 64")
        return Pointer(self.code, element, name)

    def lanes(self, type: Type) -> int:
        return self.target.lanes(type)

    def constant(self, type: Type, number: int | float | Sequence[int | float]) -> Value:
        return constant(self.code, type, number)

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        """`type` is for an initial Python number."""
        return Variable(initial if isinstance(initial, Value) else self.constant(type, initial))

    def _jump(self, label: str, then: str) -> None:
        self.code.do(f"br label %{label}\n{then}:")

    def _branch(self, condition: Value, yes: str, no: str) -> None:
        self.code.do(f"br {condition.typed}, label %{yes}, label %{no}\n{yes}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """`if condition`. For `else`, follow it with `when(~condition)`: LLVM joins the two."""
        body, after = self.code.name("then"), self.code.name("endif")
        self._branch(condition, body, after)
        yield
        self._jump(after, then=after)

    @contextmanager
    def repeat(self) -> Iterator["Repeat"]:
        """A loop that runs until one of its `only_while` conditions fails."""
        head, after = self.code.name("loop"), self.code.name("done")
        self._jump(head, then=head)
        yield Repeat(self, after)
        self._jump(head, then=after)

    @contextmanager
    def span(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        index, end = self.variable(start), self.variable(stop)
        with self.repeat() as loop:
            loop.only_while(index < end)
            yield index.get()
            stride = coerce(self.code, I64, step)
            index.set(index.emit(I64, f"add nsw {index.typed}, {stride.name}"))

    @contextmanager
    def loop(self, count: Operand) -> Iterator[Value]:
        """`for index in range(count)`."""
        with self.span(0, count) as index:
            yield index

    @contextmanager
    def blocks(self, start: Operand, stop: Value, size: Operand) -> Iterator[tuple[Value, Value]]:
        """The first index and the length of each block of `size`; the last may be shorter."""
        with self.span(start, stop, size) as first:
            yield first, minimum(stop - first, size)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """Flags for the first `count` of two or more lanes. It must be well within 32 bits."""
        return self.constant(I32, range(lanes)) < count.to(I32)

    def cover(self, count: Value, widths: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Cover `range(count)` with pieces of the first of the falling `widths` that fits.

        Use it with `for`: the body is emitted once for each width, inside a loop over the pieces'
        starts. The last piece is moved back to overlap the one before, so there is no tail.
        """
        for wider, width in zip([None, *widths], widths, strict=False):
            fits = count >= width if wider is None else (count >= width) & (count < wider)
            with self.when(fits), self.span(0, count, width) as start:
                yield minimum(start, count - width), width

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """Take task numbers until the launch has none left.

        A thread goes through its own equal run of them, so it mostly reads what it wrote in the
        layer before, which cores that share no cache need. Then it draws tickets to help with the
        others. Each run has one or two, so the whole team's looking takes linear time.

        Who gets a task differs from run to run, so no result may depend on it. A thread's tasks
        need not ascend, and it may get none. Use it once in a kernel: tasks are taken for good.
        """
        count, team, seat = self.header(Header.TASKS), self._team, self.variable(self.seat)
        with self.repeat() as runs:
            first, stop = (seat * count // team, (seat + 1) * count // team)
            with self.repeat() as loop:
                task = first + self._take(seat.get(), 1)
                loop.only_while(task < stop)
                yield task
            ticket = self._take(team, 1)
            runs.only_while(ticket < (team - 1) * 2)
            seat.set(ticket % team)


class Repeat(NamedTuple):
    builder: Builder
    after: str

    def only_while(self, condition: Value) -> None:
        self.builder._branch(condition, self.builder.code.name("body"), self.after)
