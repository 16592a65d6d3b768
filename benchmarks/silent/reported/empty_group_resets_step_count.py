"""A sharded Adam keeps its step count in each parameter group, and skips a group that is empty on its rank.

The checkpoint takes the groups from rank 0, which owns no norm weight. Rank 1 resumes with old moments and a count of
zero, so its bias correction is wrong. Fix: advance the count of empty groups too.
Evidence: on rank 1, the count of the second group falls from 20 to 0 across the load.
Returns that group's count on rank 1 after 40 steps. EXPECT is model-labelled.

Modelled on https://github.com/NVIDIA/TransformerEngine/issues/1986
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 2
EXPECT = {
    "kind": None,
    "ranks": [1],
    "step": 20,
    "where": ["FusedAdam", "optimizer", "norm"],
    "says": ["step count", "counter", "bias correction", "starts over", "reset"],
}


class FusedAdam(torch.optim.Optimizer):
    def __init__(self, groups, lr, skips_empty):
        super().__init__(groups, {"lr": lr, "step": 0})
        self.skips_empty = skips_empty

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if self.skips_empty and not group["params"]:
                continue
            group["step"] += 1
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
                mean = state["exp_avg"].lerp_(p.grad, 0.1) / (1 - 0.9 ** group["step"])
                square = state["exp_avg_sq"].lerp_(p.grad.square(), 0.001) / (1 - 0.999 ** group["step"])
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.addcdiv_(mean, square.sqrt() + 1e-8, value=-group["lr"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.norm, self.fc2 = nn.Linear(8, 16, bias=False), nn.RMSNorm(16), nn.Linear(16, 4, bias=False)

    def forward(self, x):
        return self.fc2(self.norm(self.fc1(x)).tanh())


def make_optimizer(shard, faulty):
    groups = [
        {"params": [p for p in shard if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in shard if p.ndim == 1], "weight_decay": 0.0},
    ]
    return FusedAdam(groups, lr=0.02, skips_empty=faulty)


def from_rank(source, value):
    box = [value]
    dist.broadcast_object_list(box, source)
    return box[0]


def train(faulty=True):
    torch.manual_seed(0)
    rank, net = dist.get_rank(), Net()
    model = DDP(net)
    shards = [[net.fc1.weight], [net.norm.weight, net.fc2.weight]]
    optimizer = make_optimizer(shards[rank], faulty)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(40):
        if step == 20:
            stored = copy.deepcopy(optimizer.state_dict())
            # Group settings are taken to be equal on all ranks, and are stored once.
            for group in stored["param_groups"]:
                group["step"] = from_rank(0, group["step"])
            optimizer = make_optimizer(shards[rank], faulty)
            optimizer.load_state_dict(stored)
        x = torch.randn(16, 8, generator=data)
        model.zero_grad()
        F.mse_loss(model(x), x[:, :4] - x[:, 4:]).backward()
        optimizer.step()
        for owner, shard in enumerate(shards):
            for p in shard:
                dist.broadcast(p.detach(), owner)
    return float(from_rank(1, optimizer.param_groups[1]["step"]))
