"""One rank's data shard is a batch short, so it returns while the rest wait in backward.

Fix: all ranks agree on the smallest batch count.

Modelled on https://github.com/pytorch/pytorch/issues/33148
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 4
EXPECT = {"kind": "hang", "ranks": [3], "step": 3, "where": ["all_reduce", "allreduce"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(torch.tanh(self.fc1(x)))


def train(faulty: bool = True) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    batches = torch.tensor(len(range(rank, 15, world)))
    if not faulty:
        dist.all_reduce(batches, op=dist.ReduceOp.MIN)
    for _step in range(int(batches)):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
