"""A small U-Net. As a program, `network.py RANK FOLDER` is one of two processes that train it."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import skimconv as sc

PROCESSES, STEPS = 2, 2


class Network(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.stem = nn.Sequential(sc.nn.SubmanifoldConv3d(2, 8, 3), norm(8), nn.ReLU(inplace=True))
        self.down = nn.Sequential(sc.nn.Conv3d(8, 8, 3, 2, 1), sc.nn.SubmanifoldConv3d(8, 8, 3))
        self.largest, self.average = sc.nn.MaxPool3d(2), sc.nn.AvgPool3d(2)
        self.up = sc.nn.ConvTranspose3d(8, 8, 3, 2, 1, groups=8)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        skip = self.stem(x)
        coarse = self.down(skip) + self.largest(skip) - self.average(skip)
        return self.head(torch.cat([skip, self.up(coarse, sites=skip)], 1))


def seeded_network(**options):
    torch.manual_seed(0)
    return Network(**options)


def train(model, samples):
    """The gradients of each step. The samples take turns at having no sites."""
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.01), []
    for step in range(STEPS):
        generator = torch.Generator().manual_seed(step)
        dense = torch.randn(PROCESSES, 2, 6, 6, 6, generator=generator)
        mask = torch.rand(PROCESSES, 6, 6, 6, generator=generator) < 0.2
        mask[step % PROCESSES] = False
        x = sc.SparseTensor.from_dense(dense[samples], mask[samples])
        optimizer.zero_grad()
        sc.global_pool(model(x) - x).square().mean().backward()
        gradients.append([each.grad.clone() for each in model.parameters()])
        optimizer.step()
    return gradients


def main(rank, folder):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), PROCESSES)
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESSES, timeout=patience
    )
    found = []
    for name, searches in ("llvm", False), ("llvm", True), ("torch", False):
        model = nn.parallel.DistributedDataParallel(
            seeded_network(), find_unused_parameters=searches
        )
        with sc.backend(name):
            found.append(train(model, [rank]))
    torch.save(found, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
