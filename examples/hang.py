"""One of four ranks skips a batch, and with it a collective. probe ends the deadlock, and says whose it is."""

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
    optimizer = torch.optim.AdamW(model.parameters())
    metrics_group = dist.new_group()
    for step in range(6):
        x = torch.randn(16, 32) * (100 if (rank, step) == (2, 3) else 1)
        loss = (model(x) - x.mean(1, keepdim=True)).square().mean()
        if loss < 10:  # each rank decides by its own loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        dist.all_reduce(loss.detach(), group=metrics_group)


if __name__ == "__main__":
    try:
        probe.ray.launch(train, num_ranks=4, device="cpu")
    except probe.LaunchError as error:
        print(error.run)
    else:
        sys.exit("the planted fault did not hang")
