"""Synchronised batch norm. `sync_worker.py RANK FOLDER` is one of two processes."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import skimconv as sc

PROCESSES = 2
# The share of sites in each process, step by step.
SHARES = (0.6, 0.2), (0.5, 0), (0, 0), (0, 0.4)


class Network(nn.Module):
    def __init__(self, with_dense_head):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            sc.nn.SubmanifoldConv2d(2, 4, 3),
            nn.BatchNorm1d(4),
            nn.Tanh(),
            sc.nn.Conv2d(4, 3, 3, 2),
            nn.BatchNorm1d(3, momentum=None, affine=False),
        )
        self.head = nn.BatchNorm2d(3) if with_dense_head else nn.Identity()
        self.double()

    def forward(self, x):
        return self.head(self.body(x).to_dense())


def batch(step, rank):
    torch.manual_seed(PROCESSES * step + rank)
    dense, mask = torch.randn(2, 2, 7, 7).double() + rank, torch.rand(2, 7, 7) < SHARES[step][rank]
    return sc.SparseTensor.from_dense(dense, mask)


def steps(model, ranks, average=lambda gradient: gradient):
    """Each step's output, gradients and buffers, on the data of `ranks` as one batch."""
    found = []
    for step in range(len(SHARES)):
        model.zero_grad()
        y = model(torch.cat([batch(step, rank) for rank in ranks]))
        (y + 1).sin().mean().backward()
        gradients = [average(each.grad.clone()) for each in model.parameters()]
        found.append((y.detach(), gradients, [each.clone() for each in model.buffers()]))
    return found


def averaged(gradient):
    distributed.all_reduce(gradient)
    return gradient / PROCESSES


def main(rank, folder):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), PROCESSES)
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESSES, timeout=patience
    )
    own_group = [distributed.new_group([each]) for each in range(PROCESSES)][rank]
    theirs = nn.SyncBatchNorm.convert_sync_batchnorm(Network(False))
    ours = sc.nn.SyncBatchNorm.convert_sync_batchnorm(Network(True))
    alone = sc.nn.SyncBatchNorm.convert_sync_batchnorm(Network(False), own_group)
    found = {
        "PyTorch's": steps(theirs, [rank], averaged),  # on the CPU, its wrapper refuses its layer
        "ours": steps(nn.parallel.DistributedDataParallel(ours), [rank]),
        "alone": steps(alone, [rank]),
    }
    torch.save(found, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
