"""Stores a file of each wrapper in the current format, with the eager model's results.

From the root of the repository, once for each version of the format:

    PYTHONPATH=tests python -m saving.generate

Commit the new folder, and never write it again: the tests find it by themselves.
"""

import collections
import dataclasses
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from models.networks import Lambda, pruned, ready
from skimconv.compiler.saving.container import VERSION

FOLDER = Path(__file__).parent
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Found:
    best: torch.Tensor
    label: str


def for_every_size():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), pruned(nn.Conv2d(16, 32, 3))]
    return ready(nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(32, 4, 1)))


def with_every_kind_of_object(x, net):
    y = F.interpolate(net(x), x.shape[2:], mode="bilinear")
    noughts = torch.zeros_like(y, dtype=torch.float64).contiguous()
    best = y.clamp(max=float("inf")).max(1).values
    return {"pair": Pair(*y.chunk(2, 1)), "rest": (Found(best, "max"), [y + noughts, None])}


def tensors_of(result):
    if dataclasses.is_dataclass(result):
        return tensors_of(vars(result))
    if isinstance(result, dict):
        return tensors_of([*result.values()])
    if isinstance(result, list | tuple):
        return [x for each in result for x in tensors_of(each)]
    return [result.contiguous()] if isinstance(result, torch.Tensor) else []


def main():
    torch.manual_seed(1)
    torch.export.register_dataclass(Found)
    (folder := FOLDER / f"version_{VERSION}").mkdir()
    general, converted = for_every_size(), sc.convert(for_every_size())
    sized = ready(Lambda(with_every_kind_of_object, for_every_size()))
    record = {"input 0": torch.rand(1, 3, 10, 12), "input 1": torch.rand(2, 3, 9, 8)}
    inputs = [*record.values()]
    for name, model, wrapper, seen in [
        ("optimize", sized, sc.optimize(sized, exact=True), inputs),
        ("Masked", converted, sc.Masked(converted, strict=True), inputs),
        (
            "Stream",
            general,
            sc.Stream(general, 0.25, layer_thresholds={"3": 0.5}, tolerance=0.125),
            inputs[:1],
        ),
    ]:
        for x in seen:
            wrapper(x)
        sc.save(wrapper, folder / f"{name}.safetensors")
        for number, x in enumerate(inputs):
            results = enumerate(tensors_of(model(x)))
            record |= {f"{name} {number} {place}": y.detach().clone() for place, y in results}
    safetensors.torch.save_file(record, folder / "record.safetensors")


if __name__ == "__main__":
    main()
