"""Healthy control pattern: hand-written 2 x 2 tensor and data parallelism on plain tensors.

`up` and `down` have one name and shape everywhere but are shards. `up.bias` is a shard
that starts as zeros on every rank, just like the replicated `layernorm.bias`.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 4
EXPECT = None


class EnterShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class LeaveShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Block(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.layernorm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 8)
        self.down = nn.Linear(8, 8, bias=False)
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        h = EnterShards.apply(self.layernorm(x), self.group)
        return x + LeaveShards.apply(self.down(F.gelu(self.up(h))), self.group)


def train(faulty: bool = True) -> float:
    replica, shard = divmod(dist.get_rank(), 2)
    tp_group = [dist.new_group([0, 1]), dist.new_group([2, 3])][replica]
    dp_group = [dist.new_group([0, 2]), dist.new_group([1, 3])][shard]
    torch.manual_seed(shard)
    model = Block(tp_group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = torch.Generator().manual_seed(100 + replica)
    for _step in range(4):
        x, y = torch.randn(2, 6, 8, generator=data)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        for p in model.parameters():
            dist.all_reduce(p.grad, group=dp_group)
            p.grad /= 2
        optimizer.step()
    return loss.item()
