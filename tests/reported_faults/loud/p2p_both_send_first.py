"""Two ranks swap features with blocking calls, and both send before they receive.

Fix: even ranks send first, odd ranks receive first.

Modelled on https://github.com/NVIDIA/nccl/issues/479
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 2
EXPECT = {"kind": "hang", "ranks": [0, 1], "step": 1, "where": ["send"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(torch.tanh(self.fc1(x)))


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(3):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        if step >= 1:  # mixing with the neighbour's batch starts after warm-up
            theirs = torch.empty_like(x)
            if faulty or rank % 2 == 0:
                dist.send(x, dst=1 - rank)
                dist.recv(theirs, src=1 - rank)
            else:
                dist.recv(theirs, src=1 - rank)
                dist.send(x, dst=1 - rank)
            x = 0.9 * x + 0.1 * theirs
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
