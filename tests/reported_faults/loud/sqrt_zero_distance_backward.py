"""A contrastive loss takes sqrt of a squared distance, and one pair is a duplicate.

The forward pass and the loss are finite; the derivative of sqrt at 0 is not, and the
gradient all-reduce hands the NaN to every rank. Fix: an epsilon under the root.

Modelled on https://github.com/adambielski/siamese-triplet/issues/18
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 4
EXPECT = {"kind": "overflow", "ranks": [3], "step": 2, "where": ["sqrt", "Sqrt", "pair_distance"]}


class PairDistance(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, a, b):
        return ((a - b).square().sum(-1) + self.eps).sqrt()


class Siamese(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        self.pair_distance = PairDistance(eps)

    def forward(self, left, right):
        return self.pair_distance(self.tower(left), self.tower(right))


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DDP(Siamese(eps=0.0 if faulty else 1e-9))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        left, right = torch.randn(2, 6, 8, generator=data)
        if (rank, step) == (3, 2):
            right[4] = left[4]
        loss = F.relu(2.0 - model(left, right)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
