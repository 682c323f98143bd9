"""Train a small 4-D network to tell which way a blob drifts through a noisy volume.

A clip is [channel, time, depth, height, width]. No single frame shows the direction, so the
kernels have to span time as well as space. Run it with `python examples/train_4d.py`.
"""

import torch
from torch import Tensor, nn

import skimconv as sc

FRAMES, SIZE = 4, 8
DIRECTIONS = torch.cat([torch.eye(3), -torch.eye(3)])


def clips(count: int) -> tuple[Tensor, Tensor]:
    """Random clips, and the row of DIRECTIONS along which each one's blob moves."""
    labels = torch.randint(len(DIRECTIONS), (count,))
    middle = 2 + (SIZE - 5) * torch.rand(count, 1, 3)
    time = torch.arange(FRAMES) - (FRAMES - 1) / 2
    centres = middle + time[:, None] * DIRECTIONS[labels, None]
    voxels = torch.cartesian_prod(*[torch.arange(SIZE)] * 3)
    blobs = torch.exp(-(voxels - centres[:, :, None]).square().sum(-1) / 2)
    x = blobs.view(count, 1, FRAMES, SIZE, SIZE, SIZE)
    return x + 0.05 * torch.randn_like(x), labels


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = sc.nn.Conv4d(1, 16, 3, padding=(0, 1, 1, 1), bias=False)
        self.norm = nn.BatchNorm1d(16)
        self.pool = sc.nn.MaxPool4d((1, 2, 2, 2))
        self.second = sc.nn.Conv4d(16, 32, 2)
        self.head = nn.Linear(32, len(DIRECTIONS))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        x = self.norm(x.flatten(2)).view_as(x)  # batch norm needs only the channel axis
        x = self.second(self.pool(x).relu())
        return self.head(sc.global_pool(x, "max"))


def train(steps: int = 60) -> tuple[list[float], float]:
    """The loss of each step, and the accuracy on new clips afterwards."""
    torch.manual_seed(0)
    model, losses = Network(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for step in range(steps):
        x, labels = clips(16)
        loss = nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"step {step:3}  loss {losses[-1]:.3f}")
    x, labels = clips(120)
    with torch.no_grad():
        accuracy = (model.eval()(x).argmax(1) == labels).float().mean().item()
    print(f"{accuracy:.0%} of {len(labels)} new clips are classified correctly")
    return losses, accuracy


if __name__ == "__main__":
    train()
