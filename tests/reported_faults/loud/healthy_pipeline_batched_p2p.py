"""Healthy control pattern: three pipeline stages talking through batch_isend_irecv.

Stages run different modules and different calls. All have a `norm` and a `mix` built
from one seed: equal names, shapes and starting values, yet unrelated parameters.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 3
EXPECT = None


def exchange(op, tensors, peer):
    for work in dist.batch_isend_irecv([dist.P2POp(op, t, peer, tag=i) for i, t in enumerate(tensors)]):
        work.wait()
    return tensors


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    norm, mix = nn.LayerNorm(8), nn.Linear(8, 8)
    model = nn.Sequential()
    if rank == 0:
        model.add_module("embed", nn.Embedding(20, 8))
    model.add_module("norm", norm)
    model.add_module("mix", mix)
    if rank == 2:
        model.add_module("head", nn.Linear(8, 20))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = torch.Generator().manual_seed(100)
    for _step in range(4):
        inputs, labels = torch.randint(0, 20, (2, 2, 6), generator=data)
        if rank > 0:
            inputs = [x.requires_grad_() for x in exchange(dist.irecv, [torch.empty(6, 8) for _ in range(2)], rank - 1)]
        optimizer.zero_grad()
        outputs = [model(x) for x in inputs]
        if rank == 2:
            loss = F.cross_entropy(torch.cat(outputs), labels.flatten())
            loss.backward()
        else:
            exchange(dist.isend, [out.detach() for out in outputs], rank + 1)
            torch.autograd.backward(outputs, exchange(dist.irecv, [torch.empty(6, 8) for _ in range(2)], rank + 1))
        if rank > 0:
            exchange(dist.isend, [x.grad for x in inputs], rank - 1)
        optimizer.step()
    final = loss.detach() if rank == 2 else torch.zeros(())
    dist.broadcast(final, src=2)
    return final.item()
