"""Healthy control pattern: non-finite values that are meant to be there.

-inf attention masks, one of them a buffer and a module's output; NaN-filled and
torch.empty scratch space that is overwritten; NaN as the mark of a missing label;
-inf as the identity of a MAX all-reduce.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 3
EXPECT = None


class MaskScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("causal", torch.full((6, 6), float("-inf")).triu(1))

    def forward(self, scores, keep):
        return scores + self.causal + keep.log()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mask, self.head = nn.Linear(8, 24), MaskScores(), nn.Linear(8, 4)

    def forward(self, x, keep):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        mixed = self.mask(q @ k.T / 8**0.5, keep).softmax(-1) @ v
        scratch = torch.full_like(mixed, float("nan"))
        scratch[:3] = mixed[:3]
        scratch[3:] = mixed[3:]
        return self.head(scratch)


def train(faulty: bool = True) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        x, y = torch.randn(6, 8, generator=data), torch.randn(6, 4, generator=data)
        y[rank, step] = float("nan")
        known = ~y.isnan()
        keep = (torch.arange(6) < 6 - rank).float()
        loss = F.mse_loss(model(x, keep)[known], y[known])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses = torch.empty(world, 1)
        losses[step % world] = float("nan")
        dist.all_gather(list(losses), loss.detach().reshape(1))
        best = torch.tensor(float("-inf") if rank == 1 else -loss.item())
        dist.all_reduce(best, op=dist.ReduceOp.MAX)
    return losses.mean().item()
