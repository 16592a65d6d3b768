"""The first and last pipeline stages each hold a copy of the tied embedding.

The copies go by different names, start equal, and are updated with their own partial
gradients. Fix: sum the two gradients before stepping.

Modelled on https://github.com/uw-syfi/piper/issues/13
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 3
EXPECT = {"kind": "divergence", "ranks": [0, 2], "step": 0, "where": ["embed.weight", "lm_head.weight"]}


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(rank)
    ends = dist.new_group([0, 2])
    model = nn.Sequential()
    if rank == 0:
        model.add_module("embed", nn.Embedding(20, 8))
    model.add_module("mix", nn.Linear(8, 8))
    if rank == 2:
        model.add_module("lm_head", nn.Linear(8, 20, bias=False))
    tied = model.embed.weight if rank == 0 else model.lm_head.weight if rank == 2 else None
    if tied is not None:
        dist.broadcast(tied.detach(), src=0, group=ends)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100)
    for _step in range(4):
        x, labels = torch.randint(0, 20, (2, 6), generator=data)
        if rank > 0:
            x = torch.empty(6, 8)
            dist.recv(x, src=rank - 1)
            x.requires_grad_()
        optimizer.zero_grad()
        out = model(x)
        if rank == 2:
            loss = F.cross_entropy(out, labels)
            loss.backward()
        else:
            dist.send(out.detach(), dst=rank + 1)
            grad = torch.empty_like(out)
            dist.recv(grad, src=rank + 1)
            out.backward(grad)
        if rank > 0:
            dist.send(x.grad, dst=rank - 1)
        if tied is not None and not faulty:
            dist.all_reduce(tied.grad, group=ends)
        optimizer.step()
    final = loss.detach() if rank == 2 else torch.zeros(())
    dist.broadcast(final, src=2)
    return final.item()
