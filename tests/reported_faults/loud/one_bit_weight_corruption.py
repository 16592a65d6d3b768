"""Silent hardware corruption of one replica, injected as the smallest possible change.

The lowest mantissa bit of one weight flips, outside any tensor operation. No tolerance
or norm would notice. The report's corruption is in GPU-to-GPU weight copies.

Modelled on https://github.com/NVIDIA/open-gpu-kernel-modules/issues/1257
"""

import ctypes

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 4
EXPECT = {"kind": "divergence", "ranks": [2], "step": 3, "where": ["fc2.weight"]}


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
    for step in range(6):
        if faulty and (rank, step) == (2, 3):
            ctypes.c_uint32.from_address(model.module.fc2.weight.data_ptr() + 4 * 5).value ^= 1
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
