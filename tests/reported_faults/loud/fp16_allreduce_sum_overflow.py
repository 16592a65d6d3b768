"""Gradients are compressed to fp16, summed over ranks, and only then averaged.

Each rank's contribution is finite; the inf is born inside the all-reduce.
Fix: divide before summing.

Modelled on https://github.com/pytorch/pytorch/pull/57410
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 4
EXPECT = {"kind": "overflow", "ranks": [0, 1, 2, 3], "step": 2, "where": ["all_reduce", "allreduce"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(torch.tanh(self.fc1(x)))


def train(faulty: bool = True) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        if step == 2:
            y = y + 50_000.0  # targets in the wrong unit
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        for p in model.parameters():
            wire = p.grad.half() if faulty else (p.grad / world).half()
            dist.all_reduce(wire)
            p.grad.copy_(wire / world if faulty else wire)
        optimizer.step()
    return loss.item()
