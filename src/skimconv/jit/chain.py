"""Runs many launches in one parallel region with a barrier after each.

A small layer takes no longer than Python needs to launch it, and the other threads would idle.
"""

import struct
from array import array
from collections.abc import Sequence

from torch import Tensor

from skimconv.core.cache import Cache
from skimconv.jit import threads
from skimconv.jit.kernel import Launch, scratch_for
from skimconv.jit.links import Branch, Call, Counted, Deferred, Link
from skimconv.jit.tables import Table, linked, table, word_of
from skimconv.jit.target import current_target
from skimconv.jit.threads import Barrier, Header
from skimconv.jit.walk import MOST_WORDS, Record, level_bounds, walk, walk_apart

_walks: Cache[object, Launch] = Cache(8)


class Chain:
    """Sections of links. Only one thread may call it at a time.

    Each call gives the addresses of the tensors that take the places of the stand-ins.
    """

    def __init__(
        self, sections: Sequence[Sequence[Link]], stand_ins: Sequence[Tensor] = ()
    ) -> None:
        self.launches: list[Launch] = []  # of all links so far, which keeps their tables alive
        self._kept: list[object] = []  # all that a record has the address of
        self._pauses: dict[int, tuple[Table, Call | Deferred]] = {}
        self._scratch_bytes, self._reached = 0, table([0])
        self._numbers = {each.data_ptr(): number for number, each in enumerate(stand_ins)}
        self._heads = [self._record(Record.JUMP, 0)]
        for links in sections[::-1]:
            first = self._records(links, word_of(self._heads[-1]))
            self._heads.append(self._record(Record.JUMP, first))
        self._heads.reverse()
        self._numbers.clear()

    def stand_in(self, number: int, like: Tensor) -> Tensor:
        """For deferred links. Its memory is never touched."""
        self._kept.append(result := like.new_empty_strided(like.shape, like.stride()))
        self._numbers[result.data_ptr()] = number
        return result

    def __call__(self, addresses: "array[int]", sections: range | None = None) -> None:
        """A `Call` may change the `addresses`."""
        sections = range(len(self._heads) - 1) if sections is None else sections
        at, last = word_of(self._heads[sections.start]), word_of(self._heads[sections.stop])
        while at != last:
            if at not in self._pauses:
                at = self._walk(at, last, addresses)
                continue
            record, pause = self._pauses[at]
            if isinstance(pause, Call):
                pause.function()
                at = record[1]
            else:
                first = self._records(pause.make(), record[1])
                record[0:2] = array("q", [Record.JUMP, first])
                del self._pauses[at]

    def _walk(self, first: int, last: int, addresses: "array[int]") -> int:
        team, pool = threads.count(), threads.pool()
        barrier = pool.barrier if team > 1 and pool is not None else Barrier()
        launch = _walks.obtain(current_target(), lambda: walk().prepare())
        launch.on(
            scratch_for(team, self._scratch_bytes),
            team,
            team,
            {
                "first": first,
                "last": last,
                "addresses": addresses,
                **barrier._asdict(),
                "seats": array("q", bytes(16 * threads.seat_words(team))),
                "reached": self._reached,
            },
        )
        reached: int = self._reached[0]
        return reached

    def _record(self, kind: Record, following: int, *words: int | Table) -> Table:
        self._kept.append(record := linked([kind.value, following, *words]))
        return record

    def _records(self, links: Sequence[Link], following: int) -> int:
        """The address of the first."""
        for link in links[::-1]:
            if isinstance(link, Call | Deferred):
                record = self._record(Record.PAUSE, following)
                self._pauses[word_of(record)] = record, link
            elif isinstance(link, Branch):
                record = self._branch(link, following)
            elif link[1] == 0:
                continue
            else:
                record = self._launch(*link, following)
            following = word_of(record)
        return following

    def _branch(self, branch: Branch, following: int) -> Table:
        words: list[int] = []
        for links, seconds, terms, least in branch.options:
            words += self._records(links, following), least, _bits(seconds)
            for counter, rate in [*terms, *[(branch.counter, 0.0)] * (2 - len(terms))]:
                words += word_of(counter), _bits(rate)
        self._kept.append(branch)
        fields = word_of(branch.counter), table(words), len(branch.options), word_of(branch.taken)
        return self._record(Record.BRANCH, following, *fields)

    def _launch(self, launch: Launch, tasks: int | Counted, following: int) -> Table:
        moving = {
            name: (self._numbers[start], tensor.data_ptr() - start)
            for name, tensor in launch.tensors().items()
            if (start := tensor.untyped_storage().data_ptr()) in self._numbers
        }
        self.launches.append(launch := launch.opening(moving) if moving else launch)
        self._scratch_bytes = max(self._scratch_bytes, launch.scratch_bytes)
        words = table(launch.words(0 if isinstance(tasks, Counted) else tasks))
        assert len(words) < MOST_WORDS
        places = table([(launch.place_of(name), *at) for name, at in moving.items()])
        fields: list[int | Table] = [launch.address, words, len(words), places, len(moving)]
        fields += self._counted(launch, tasks) if isinstance(tasks, Counted) else [0] * 4
        return self._record(Record.LAUNCH, following, *fields)

    def _counted(self, launch: Launch, counted: Counted) -> list[int | Table]:
        splits = [*map(counted.split, level_bounds(counted.most))]
        count = launch.place_of(counted.name) if counted.name else MOST_WORDS - 1
        places = [count, Header.TASKS, *map(launch.place_of, splits[0][1])]
        levels = table([(tasks, *arguments.values()) for tasks, arguments in splits])
        self._kept.append(counted.counter)
        return [word_of(counted.counter), table(places), len(places) - 1, levels]


def run_apart(chains: Sequence[Chain], addresses: Sequence[Sequence[int]]) -> None:
    """Once for each row of `addresses`. Every thread has its own of the chains, which are alike.

    They must be nothing but launches.
    """
    assert not any(chain._pauses for chain in chains)
    walks = [
        walk().prepare(
            first=chain._heads[0],
            last=chain._heads[-1],
            **Barrier()._asdict(),
            seats=array("q", bytes(16 * threads.seat_words(1))),
            reached=chain._reached,
        )
        for chain in chains
    ]
    launch = walk_apart().prepare(
        walk=walks[0].address,
        walks=linked([table(each.words(1)) for each in walks]),
        place=walks[0].place_of("addresses"),
        addresses=table(addresses),
        count=len(addresses[0]),
        scratch=chains[0]._scratch_bytes,
    )
    launch.on(scratch_for(len(chains), launch.scratch_bytes), len(chains), len(addresses), {})


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])
