"""Adam on fp16 parameters: eps=1e-8 rounds to zero.

Embedding rows that no token used have zero moments, so the first update is 0/0 although
the loss and all gradients are finite. Fix: an eps that fp16 can hold.

Modelled on https://github.com/pytorch/pytorch/issues/147437
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 2
EXPECT = {
    "kind": "overflow",
    "ranks": [0, 1],
    "step": 0,
    "where": ["Adam", "addcdiv", "optimizer.step", "embed.weight"],
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 8)
        self.head = nn.Linear(8, 4)

    def forward(self, tokens):
        return self.head(self.embed(tokens))


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DDP(Net().half())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-8 if faulty else 1e-3)
    data = torch.Generator().manual_seed(100 + rank)
    for _step in range(3):
        tokens = torch.randint(0, 32, (8,), generator=data)
        loss = F.cross_entropy(model(tokens).float(), tokens % 4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
