"""Rank 0 validates through the DDP wrapper while the others wait at a barrier.

The model has buffers, so that forward starts a broadcast that nobody wrote and nobody
joins. Fix: validate on `.module`.

Modelled on https://github.com/pytorch/pytorch/issues/54059
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 3
EXPECT = {"kind": "collective_mismatch", "ranks": [0], "step": 2, "where": ["broadcast"]}


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        if step == 2:
            if rank == 0:
                model.eval()
                with torch.no_grad():
                    (model if faulty else model.module)(torch.ones(4, 8))
                model.train()
            dist.barrier()
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
