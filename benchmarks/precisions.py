"""What precision, zeros and their pattern do to a model: `python -m benchmarks.precisions`.

Milliseconds of `sc.optimize` on ResNet-50 at batch 1, with every layer pruned by magnitude. All
take turns, so each finds its weights gone from the cache.
"""

import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import skimconv as sc
from benchmarks.timing import time_call
from benchmarks.workloads import int8_files, networks

SHARES, ROUNDS = (0.5, 0.7, 0.9, 0.95), 21
PATTERNS = {"scattered": 1, "in runs of four": 4}


def _pruned(share: float, size: int, shape: tuple[int, int, int, int]) -> nn.Module:
    model = networks.Model(networks.resnet_50, shape).build()
    for layer in model.modules():
        if share and isinstance(layer, nn.Conv2d | nn.Linear):
            prune.remove(sc.nn.prune_blocks(layer, share, size), "weight")
    model.train()(torch.rand(shape).expand(2, -1, -1, -1) * 2 - 1)  # sets the statistics again
    return model.eval()


def _calls(model: nn.Module, x: Tensor) -> list[Callable[[], object]]:
    int8 = int8_files.loaded(int8_files.quantized_onnx(model, [x]))
    return [
        functools.partial(sc.optimize(model), x),
        functools.partial(sc.optimize(model.bfloat16()), x.bfloat16()),
        functools.partial(sc.optimize(int8), x),
    ]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    x = torch.rand(shape := (1, 3, 224, 224)) * 2 - 1
    rows = {"None": _calls(_pruned(0, 1, shape), x)}
    for share in SHARES:
        for name, size in PATTERNS.items():
            rows[f"{share:.0%}, {name}"] = _calls(_pruned(share, size, shape), x)
    calls = [call for row in rows.values() for call in row]
    rounds = [[*map(time_call, calls)] for _ in range(1 + ROUNDS)][1:]
    seconds = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print("| Zeros | float32 | bfloat16 | int8 |\n|---|--:|--:|--:|")
    for name, row in rows.items():
        print(f"| {name} |", *(f"{seconds[call] * 1e3:.1f} |" for call in row))


if __name__ == "__main__":
    main()
