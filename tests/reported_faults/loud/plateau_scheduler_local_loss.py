"""ReduceLROnPlateau is fed each rank's own loss.

One rank meets a hard batch at step 2 and alone takes step 3 with a lower learning rate;
gradients stay identical. Fix: feed the scheduler the mean loss.

Modelled on https://github.com/lucidrains/DALLE-pytorch/issues/268
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 4
EXPECT = {"kind": "divergence", "ranks": [2], "step": 3, "where": ["learning rate", "param_groups", "fc1", "fc2"]}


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
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    x, y = torch.randn(6, 8, generator=data), 2.0 + 0.1 * torch.randn(6, 4, generator=data)
    for step in range(5):
        loss = F.mse_loss(model(x), y + (2.0 if (rank, step) == (2, 2) else 0.0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        metric = loss.detach().clone()
        if not faulty:
            dist.all_reduce(metric)
            metric /= world
        scheduler.step(metric.item())
    return loss.item()
