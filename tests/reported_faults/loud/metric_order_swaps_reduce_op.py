"""Metrics are reduced in dict order, and one rank fills its dict in another order.

Shapes and dtypes agree, so nothing fails: that rank's MAX meets the others' SUM and the
logged numbers are wrong. The report has mismatched keys; giving the keys different
reduce ops is this file's variation. Fix: reduce in sorted order.

Modelled on https://github.com/Lightning-AI/pytorch-lightning/pull/21434
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 3
EXPECT = {"kind": "collective_mismatch", "ranks": [1], "step": 2, "where": ["all_reduce", "allreduce"]}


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
    for step in range(4):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        if (rank, step) == (1, 2):
            y[0, 0] = 25.0
        out = model(x)
        loss = F.mse_loss(out, y)
        worst = (out - y).detach().abs().max()
        metrics = {"worst_error": worst} if worst > 10.0 else {}
        metrics["loss_sum"] = loss.detach().clone()
        metrics.setdefault("worst_error", worst)
        for key in metrics if faulty else sorted(metrics):
            dist.all_reduce(metrics[key], op=dist.ReduceOp.MAX if key == "worst_error" else dist.ReduceOp.SUM)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
