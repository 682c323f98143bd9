"""Runs many launches in one parallel region with a barrier after each.

A small layer takes no longer than Python needs to launch it, and the other threads would idle.
"""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from skimconv.jit import threads
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import Launch, kernel, new_scratch
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64

Link: TypeAlias = tuple[Launch, int]  # with every argument fixed, and its tasks


@kernel
def chain(b: Builder) -> None:
    """`links` has the address of each kernel and of its arguments.

    It takes no tasks itself: every thread calls every link, and so meets every barrier.
    """
    links, count, barrier = b.pointer("links", I64), b.integer("count"), b.pointer("barrier", I8)
    with b.loop(count) as link:
        function, arguments = (Pointer.at(links[link * 2 + n], I8) for n in (0, 1))
        b.code.do(f"call void {function.name}(ptr {arguments.name})")
        with b.when(barrier.is_given):
            b.code.do(f"call void {barrier.name}()")


class _Layout:
    """The scratch, arguments and seats of all links for one size of team.

    Its words hold addresses of one another, so it is replaced whole or not at all.
    """

    def __init__(self, links: Sequence[Link], team: int, barrier: int) -> None:
        self.team = team
        self._scratch = new_scratch(team, max(launch.scratch_bytes for launch, _ in links))
        parts = [launch.words(tasks, self._scratch) for launch, tasks in links]
        self._words = array("q", [0]) * sum(len(part) + threads.seat_words(team) for part in parts)
        start, done, addresses = self._words.buffer_info()[0], 0, array("q")
        for (launch, _), part in zip(links, parts, strict=True):
            address = start + done * part.itemsize
            threads.add_seats(part, team, address)
            memoryview(self._words)[done : done + len(part)] = part
            addresses.extend([launch.address, address])
            done += len(part)
        self._unused_words = self._words[:]
        self._launch = chain().prepare(links=addresses, count=len(links), barrier=barrier)

    def run(self) -> None:
        memoryview(self._words)[:] = self._unused_words  # frees the seats, in place
        self._launch(self.team)


class Chain:
    """It has scratch and arguments of its own, so only one thread may call it at a time."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self._layout: _Layout | None = None

    def __call__(self) -> None:
        team, pool = threads.count(), threads.pool()
        barrier = pool.barrier if team > 1 and pool is not None else 0
        if len(self.links) == 1 or (team > 1 and not barrier):
            for launch, tasks in self.links:
                launch(tasks)
            return
        if self._layout is None or self._layout.team != team:
            self._layout = _Layout(self.links, team, barrier)
        self._layout.run()
