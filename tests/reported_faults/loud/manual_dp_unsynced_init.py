"""Data parallelism without DDP: gradients are averaged, but the weights never were equal.

Same names, same shapes, different values from the start, exactly like tensor-parallel
shards; only the shared gradients show that these are replicas. The report used FSDP's
NO_SHARD; here the averaging is by hand, on one flat buffer. Fix: broadcast the weights.

Modelled on https://github.com/pytorch/torchtitan/issues/166
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 3
EXPECT = {"kind": "divergence", "ranks": [0, 1, 2], "step": 0, "where": ["fc1", "fc2"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(torch.tanh(self.fc1(x)))


def train(faulty: bool = True) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = Net()
    params = list(model.parameters())
    if not faulty:
        for p in params:
            dist.broadcast(p.detach(), src=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for _step in range(4):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        flat = torch.cat([p.grad.flatten() for p in params])
        dist.all_reduce(flat)
        for p, piece in zip(params, flat.split([p.numel() for p in params]), strict=False):
            p.grad.copy_(piece.view_as(p) / world)
        optimizer.step()
    return loss.item()
