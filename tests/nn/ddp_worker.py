"""One of two training processes: `ddp_worker.py RANK FOLDER` saves its gradients in FOLDER."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed

import skimconv as sc

PROCESSES, STEPS = 2, 2


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = sc.nn.Conv4d(2, 4, 3, padding="same")
        self.pool = sc.nn.MaxPool4d(2)
        self.up = sc.nn.ConvTranspose4d(4, 2, 2, stride=2)

    def forward(self, x, mask):
        return self.up(self.pool(self.down(x, mask)), mask)


def batch(step):
    """One sample for each process. They take turns at having an empty mask."""
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(PROCESSES, 2, 4, 4, 4, 4, generator=generator)
    mask = torch.rand(PROCESSES, 4, 4, 4, 4, generator=generator) < 0.4
    mask[step % PROCESSES] = False
    return x, mask


def train(model, samples):
    """The gradients of each step."""
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(STEPS):
        x, mask = (each[samples] for each in batch(step))
        optimizer.zero_grad()
        (model(x, mask) - x).square().mean().backward()
        gradients.append([each.grad.clone() for each in model.parameters()])
        optimizer.step()
    return gradients


def seeded_network():
    torch.manual_seed(0)
    return Network()


def main(rank, folder):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), PROCESSES)
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESSES, timeout=patience
    )
    found = {}
    for name in "llvm", "torch":
        with sc.backend(name):
            found[name] = train(torch.nn.parallel.DistributedDataParallel(seeded_network()), [rank])
    torch.save(found, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
