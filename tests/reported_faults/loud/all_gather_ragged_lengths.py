"""Each rank trims its batch to its longest sequence and then all-gathers the tokens.

One batch is shorter than the others. Fix: gather at the padded length.

Modelled on https://github.com/pytorch/pytorch/issues/56112
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 3
EXPECT = {"kind": "collective_mismatch", "ranks": [1], "step": 2, "where": ["all_gather", "allgather"]}


def train(faulty: bool = True) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DDP(nn.EmbeddingBag(32, 8, padding_idx=0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        longest = 5 if (rank, step) == (1, 2) else 8
        tokens = torch.randint(1, 32, (4, longest), generator=data)
        if not faulty:
            tokens = F.pad(tokens, (0, 8 - longest))
        everyone = [torch.zeros_like(tokens) for _ in range(world)]
        dist.all_gather(everyone, tokens)
        vectors = model(torch.cat(everyone))
        mine = torch.arange(4) + 4 * rank
        loss = F.cross_entropy(vectors[mine] @ vectors.T, mine)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
