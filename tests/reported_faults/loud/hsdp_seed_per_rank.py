"""Each rank seeds itself differently, and fully_shard does not broadcast weights.

On a replicate x shard mesh the replicas (ranks 0/2 and 1/3) start unequal and get the
same gradients ever after. Fix: one seed for initialisation.

Modelled on https://github.com/allenai/OLMo-core/pull/319
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

NUM_RANKS = 4
EXPECT = {"kind": "divergence", "ranks": [0, 1, 2, 3], "step": 0, "where": ["fc1", "fc2"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(torch.tanh(self.fc1(x)))


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(rank if faulty else 0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(Net(), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for _step in range(3):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
