"""Healthy control pattern: DDP ranks that rightly differ in all but their parameters.

Different data, batch sizes, initial seeds, dropout masks and BatchNorm statistics; rank 0
alone evaluates, keeps an averaged copy of the model and gathers the logs.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 3
EXPECT = None


def train(faulty: bool = True) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = DDP(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 4)))
    average = copy.deepcopy(model.module).eval() if rank == 0 else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _step in range(5):
        x, y = torch.randn(4 + rank, 8) * 4**rank, torch.randn(4 + rank, 4)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), model.parameters(), strict=False):
                    slow.lerp_(fast, 0.1)
                model.eval()
                model.module(torch.ones(2, 8))
                average(torch.ones(2, 8))
                model.train()
        dist.gather_object({"note": "x" * rank, "loss": loss.item()}, [None] * world if rank == 0 else None, dst=0)
        dist.barrier()
    return loss.item()
