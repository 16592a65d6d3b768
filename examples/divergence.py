"""Four DDP ranks whose loss looks fine, while one of them no longer trains the same model as the others."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import probe


def train():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3)
    for _ in range(8):
        x = torch.randn(16, 32)
        loss = (model(x) - x.mean(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"loss: {loss.item():.3f}")
            schedule.step()  # indented once too often


if __name__ == "__main__":
    run = probe.ray.launch(train, num_ranks=4, device="cpu")
    print(run)
    sys.exit("probe missed the planted fault" if run.ok else 0)
