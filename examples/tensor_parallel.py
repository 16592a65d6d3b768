"""A tensor-parallel MLP against the same MLP in one process. The port adds its bias on every rank, before the sum."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import probe


class RowParallel(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = own_piece(whole.weight, dim=1), whole.bias

    def forward(self, x):
        y = nn.functional.linear(x, self.weight, self.bias)  # the bias belongs after the all-reduce
        dist.all_reduce(y.detach())
        return y


def own_piece(parameter, dim):
    return nn.Parameter(parameter.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()].clone())


def train(is_parallel):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.up, model.act, model.down = nn.Linear(32, 64, bias=False), nn.GELU(), nn.Linear(64, 8)
    if is_parallel:
        model.up.weight, model.down = own_piece(model.up.weight, dim=0), RowParallel(model.down)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(16, 32)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    with probe.attach("probe-runs/single"):
        train(is_parallel=False)
    run = probe.ray.launch(train, num_ranks=2, args=(True,), device="cpu", shards={"up.weight": 0, "down.weight": 1})
    comparison = probe.compare(run, "probe-runs/single")
    comparison.report()
    print(comparison)
    sys.exit("probe missed the planted fault" if comparison.ok else 0)
