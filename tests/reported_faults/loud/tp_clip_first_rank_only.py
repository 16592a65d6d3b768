"""Hand-written tensor parallelism reuses the list of gradients counted for the norm to clip.

Replicated parameters are counted on rank 0 only, so only rank 0 clips them, and the
LayerNorm copies part at the first step where clipping bites. Rank 0 is named as the odd
one out, although it is the others that miss the clip. Fix: clip every gradient.

Modelled on the BLOOM-176B incident of 2022-03-24,
https://github.com/bigscience-workshop/bigscience/blob/master/train/tr11-176B-ml/chronicles.md
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 4
EXPECT = {"kind": "divergence", "ranks": [0], "step": 2, "where": ["layernorm"]}
MAX_NORM = 5.0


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
    def __init__(self):
        super().__init__()
        self.layernorm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 4)
        self.down = nn.Linear(4, 8, bias=False)

    def forward(self, x):
        h = EnterShards.apply(self.layernorm(x), None)
        return x + LeaveShards.apply(self.down(F.gelu(self.up(h))), None)


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = Block()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    counted = [p for name, p in model.named_parameters() if rank == 0 or "layernorm" not in name]
    data = torch.Generator().manual_seed(100)
    for step in range(5):
        x, y = torch.randn(2, 6, 8, generator=data)
        loss = F.mse_loss(model(x), y * (50.0 if step == 2 else 1.0))
        optimizer.zero_grad()
        loss.backward()
        squares = sum(p.grad.square().sum() for p in counted)
        dist.all_reduce(squares)
        factor = (MAX_NORM / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for p in counted if faulty else model.parameters():
            p.grad.mul_(factor)
        optimizer.step()
    return loss.item()
