"""The random choices of one case."""

import math
import random

import torch

from skimconv.jit.target import TARGETS, host_target
from support.tensors import DTYPES, GUARDED_SIDES

# A new kernel variant takes as long as fifty cases. So what selects one is drawn once for each
# round of this many cases, and everything else for each case.
ROUND = 5000
# Below, on and above the vector widths and register tiles of every target.
_EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129)


class Draw(random.Random):
    """`round` makes the same choices in each case of a round. `notes` describe a failed case."""

    def __init__(self, number):
        super().__init__(number)
        self.number, self.notes = number, {}
        self.round = random.Random(f"round {number // ROUND}")
        self.dtype, self.target = torch.float32, host_target()
        if number // ROUND % 4 == 1:
            self.target = self.round.choice(TARGETS).on_host()
        elif number // ROUND % 2:
            self.dtype = self.round.choice([each for each in DTYPES if each != torch.float32])
        self.note(dtype=self.dtype)

    def recurring(self, count):
        """One of `count` sequences of choices that the cases of a round share."""
        shared = Draw(self.number)
        shared.seed(f"round {self.number // ROUND}, sequence {self.randrange(count)}")
        return shared

    def note(self, **facts):
        self.notes.update(facts)

    def chance(self, share):
        return self.random() < share

    def weighted(self, weights):
        return self.choices(list(weights), weights.values())[0]

    def side(self):
        return self.choice(GUARDED_SIDES)

    def rank(self, most=5):
        return self.choices(range(1, most + 1), [3, 8, 3, 1.2, 0.6][:most])[0]

    def edge(self, most):
        return self.choice([size for size in _EDGES if size <= max(most, 1)])

    def sizes(self, rank, cells):
        """Of a grid with at most that many cells."""
        sizes = []
        for left in range(rank, 0, -1):
            room = cells // math.prod(sizes)
            most = max(min(room, round(1.5 * room ** (1 / left))), 1)
            sizes.append(self.edge(most) if self.chance(0.4) else self.randint(-(-most // 3), most))
        self.shuffle(sizes)
        return tuple(sizes)
