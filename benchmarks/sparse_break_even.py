"""Up to which occupancy sparse input beats a dense layer: `python -m benchmarks.sparse_break_even`.

One submanifold 3 x 3 x 3 layer, 32 to 32 channels, on random sites of a 48^3 grid. Our side starts
from coordinates, so it builds its neighbour map in every call.
"""

import functools
import statistics

import torch
from torch import Tensor

import skimconv as sc
from benchmarks.timing import time_call

GRID, CHANNELS, ROUNDS = (48, 48, 48), 32, 7


def _sparse(features: Tensor, coords: Tensor, weight: Tensor) -> sc.SparseTensor:
    x = sc.SparseTensor(features, coords, GRID, 1)
    return sc.conv(x, weight, padding="same", sites=x)


def main() -> None:
    torch.manual_seed(0)
    layout = torch.channels_last_3d
    image = torch.randn(1, CHANNELS, *GRID).contiguous(memory_format=layout)
    weight = torch.randn(CHANNELS, CHANNELS, 3, 3, 3).contiguous(memory_format=layout)
    dense = functools.partial(torch.conv3d, image, weight, padding=1)
    for share in 0.01, 0.1, 0.3, 0.5, 0.7, 0.9:
        coords = (torch.rand(1, *GRID) < share).nonzero()
        sparse = functools.partial(_sparse, torch.randn(len(coords), CHANNELS), coords, weight)
        rounds = [(time_call(dense), time_call(sparse)) for _ in range(ROUNDS)]
        peer, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"{share:4.0%} occupied: {peer / ours:.2f} times dense PyTorch's speed")


if __name__ == "__main__":
    main()
