"""Runs many launches in one parallel region with a barrier after each.

A small layer takes no longer than Python needs to launch it, and the other threads would idle.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from skimconv.jit import threads
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import Launch, Scratch, kernel, scratch_for
from skimconv.jit.memory import Pointer
from skimconv.jit.threads import Header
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


class _Link(NamedTuple):
    launch: Launch
    tasks: int
    moving: dict[str, tuple[int, int]]  # arguments, each with its tensor's number and a byte offset


class _Layout:
    """The arguments and seats of all links for one size of team.

    Its words hold addresses of one another, so it is replaced whole or not at all.
    """

    def __init__(self, links: Sequence[_Link], team: int, barrier: int) -> None:
        self.team = team
        self._scratch_bytes = max(link.launch.scratch_bytes for link in links)
        scratch = scratch_for(team, self._scratch_bytes)
        parts = [launch.words(tasks, scratch) for launch, tasks, _ in links]
        self._starts: list[int] = []
        self._scratch_words = scratch[2:]
        self._words = array("q", [0]) * sum(len(part) + threads.seat_words(team) for part in parts)
        start, done, addresses = self._words.buffer_info()[0], 0, array("q")
        self._moving: list[tuple[int, int, int]] = []
        for (launch, _, moving), part in zip(links, parts, strict=True):
            address = start + done * part.itemsize
            threads.add_seats(part, team, address)
            memoryview(self._words)[done : done + len(part)] = part
            addresses.extend([launch.address, address])
            self._moving += [(done + launch.place_of(name), *at) for name, at in moving.items()]
            self._starts.append(done)
            done += len(part)
        self._unused_words = self._words[:]
        self._launch = chain().prepare(links=addresses, count=len(links), barrier=barrier)

    def run(self, addresses: Sequence[int]) -> None:
        scratch = scratch_for(self.team, self._scratch_bytes)
        if scratch[2:] != self._scratch_words:
            self._move_to(scratch)
        memoryview(self._words)[:] = self._unused_words  # frees the seats, in place
        for place, number, offset in self._moving:
            self._words[place] = addresses[number] + offset
        self._launch(self.team)

    def _move_to(self, scratch: Scratch) -> None:
        self._scratch_words = 0, 0
        for start in self._starts:
            self._unused_words[start + Header.SCRATCH] = scratch.address
            self._unused_words[start + Header.SCRATCH_BYTES_PER_THREAD] = scratch.bytes_per_thread
        self._scratch_words = scratch[2:]


class Chain:
    """It has arguments of its own, so only one thread may call it at a time.

    Each call gives the addresses of tensors that take the place of the `stand_ins`.
    """

    def __init__(self, links: Sequence[Link], stand_ins: Sequence[Tensor] = ()) -> None:
        numbers = {each.data_ptr(): number for number, each in enumerate(stand_ins)}
        self.links = []
        for launch, tasks in links:
            moving = {
                name: (numbers[start], tensor.data_ptr() - start)
                for name, tensor in launch.tensors().items()
                if (start := tensor.untyped_storage().data_ptr()) in numbers
            }
            self.links.append(_Link(launch.opening(moving) if moving else launch, tasks, moving))
        self._layout: _Layout | None = None

    def __call__(self, addresses: Sequence[int] = ()) -> None:
        team, pool = threads.count(), threads.pool()
        barrier = pool.barrier if team > 1 and pool is not None else 0
        if len(self.links) == 1 or (team > 1 and not barrier):
            for launch, tasks, moving in self.links:
                launch(tasks, **{name: addresses[n] + at for name, (n, at) in moving.items()})
            return
        if self._layout is None or self._layout.team != team:
            self._layout = _Layout(self.links, team, barrier)
        self._layout.run(addresses)
