"""Healthy control pattern: FSDP2 with sizes that do not divide by the rank count.

Shards are padded, some are empty, and the LayerNorm shards start equal and then part.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

NUM_RANKS = 3
EXPECT = None


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 4))
    mesh = init_device_mesh("cpu", (NUM_RANKS,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model[1], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = torch.Generator().manual_seed(100 + rank)
    for _step in range(4):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return loss.item()
