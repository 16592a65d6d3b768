"""Eight DDP ranks train a small model. One bad batch on one rank makes every rank NaN, and probe says where."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import probe


class Gate(nn.Module):
    def forward(self, x, confidence):
        return x * torch.log(confidence + 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64))
        self.gate = Gate()
        self.head = nn.Linear(64, 1)

    def forward(self, x, confidence):
        return self.head(self.gate(self.encoder(x), confidence))


def train():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(4):
        x, confidence = torch.randn(16, 32), torch.rand(16, 1)
        if (rank, step) == (5, 2):
            confidence[3] = -999  # a dataset's code for "unknown"
        loss = (model(x, confidence) - x.mean(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    run = probe.ray.launch(train, num_ranks=8, device="cpu", level="auto")
    print(f"last loss by rank: {run.results}")
    print(run)
    sys.exit("probe missed the planted fault" if run.ok else 0)
