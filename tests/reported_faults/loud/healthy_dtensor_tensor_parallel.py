"""Healthy control pattern: DTensor tensor and sequence parallelism.

Sharded and replicated DTensors sit beside plain replicated parameters, and the norm's
gradient is a Partial whose local values rightly differ between ranks.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

NUM_RANKS = 2
EXPECT = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down, self.head = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.down(F.gelu(self.up(self.norm(x)))))


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel()}
    model = parallelize_module(Net(), init_device_mesh("cpu", (NUM_RANKS,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    data = torch.Generator().manual_seed(100)
    for _step in range(4):
        x, y = torch.randn(2, 6, 8, generator=data), torch.randn(2, 6, 4, generator=data)
        loss = F.mse_loss(model(x.chunk(NUM_RANKS, dim=1)[rank].contiguous()), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
