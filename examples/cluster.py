"""A long job on a Ray cluster that you have started, with probe left on. Run it on one of the cluster's nodes:

    python examples/cluster.py head:6379 s3://bucket/runs/a

A worn-out host flips one bit of one weight. probe tells of it while the job runs, and stops the job.
"""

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
    for step in range(1_000_000):
        if (rank, step) == (3, 40):
            model.module[2].weight.data.view(torch.int32)[0, 7] ^= 1
        x = torch.randn(16, 32)
        optimizer.zero_grad()
        (model(x) - x.mean(1, keepdim=True)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    address, output = sys.argv[1:]
    run = probe.ray.launch(
        train,
        num_ranks=4,
        address=address,
        output=output,
        device="cpu",
        resources_per_rank={"CPU": 0.25},
        keep_steps=20,
        on_error="stop",
        on_finding=lambda finding: print(f"to the pager: {finding.kind} on ranks {finding.ranks}"),
    )
    print(run)
    sys.exit("probe missed the planted fault" if run.ok else 0)
