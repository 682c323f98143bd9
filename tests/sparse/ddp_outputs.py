"""Models that take and return our objects. `ddp_outputs.py RANK FOLDER` is one of two processes."""

import datetime
import itertools
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import skimconv as sc
from skimconv.compat import spconv

PROCESSES, STEPS = 2, 3  # a static graph treats its first two steps specially
KINDS = "SparseTensor", "SparseConvTensor", "PrunedWeight"
MODES = "plain", "static_graph", "find_unused_parameters"


class Model(nn.Module):
    def __init__(self, kind, nested, mode):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.nested = kind, nested
        if kind == "SparseConvTensor":
            self.layer = spconv.SparseConv2d(2, 3, 3, 2, indice_key="down")
        else:
            self.layer = sc.nn.Conv2d(2, 3, 3, 2)
        self.unused = None if mode == "plain" else nn.Linear(1, 1)

    def forward(self, given):
        x = given["in"][0] if self.nested else given
        if self.kind == "PrunedWeight":
            y = x.with_values(x.values * self.layer.weight.sum() + self.layer.bias.sum())
        else:
            y = self.layer(x)
        return {"out": [y], "name": self.kind} if self.nested else y


def gradients(model, kind, nested, rank):
    """Of each step, on the data of `rank`."""
    found = []
    for step in range(STEPS):
        torch.manual_seed(PROCESSES * step + rank)
        dense = torch.randn(1, 2, 7, 7) * (torch.rand(7, 7) < 0.4)
        if kind == "SparseConvTensor":
            x = spconv.SparseConvTensor.from_dense(dense.movedim(1, -1))
        else:
            x = getattr(sc, kind).from_dense(dense)
        model.zero_grad()
        y = model({"in": [x]})["out"][0] if nested else model(x)
        (y.values if kind == "PrunedWeight" else y.features).square().mean().backward()
        found.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
    return torch.stack(found)


def each_case(run):
    cases = itertools.product(KINDS, (False, True), MODES)
    return {case: run(Model(*case), *case) for case in cases}


def averaged_here(model, kind, nested, _):
    return sum(gradients(model, kind, nested, rank) for rank in range(PROCESSES)) / PROCESSES


def main(rank, folder):
    def averaged_by_pytorch(model, kind, nested, mode):
        options = {} if mode == "plain" else {mode: True}
        return gradients(nn.parallel.DistributedDataParallel(model, **options), kind, nested, rank)

    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), PROCESSES)
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESSES, timeout=patience
    )
    torch.save(each_case(averaged_by_pytorch), folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
