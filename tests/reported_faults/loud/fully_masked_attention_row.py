"""A left-padded sample under a causal mask leaves one query with no key to attend to.

Softmax over a row of -inf is NaN. Every other batch holds harmless -inf too.
Fix: need_weights=False, whose attention path returns zeros for such a row.

Modelled on https://github.com/pytorch/pytorch/issues/41508
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 4
EXPECT = {"kind": "overflow", "ranks": [2], "step": 3, "where": ["self_attn", "softmax"]}


class Net(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.need_weights = need_weights
        self.stem = nn.Linear(8, 16)
        self.self_attn = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, x, padding):
        h = self.stem(x)
        future = torch.ones(5, 5, dtype=torch.bool).triu(1)
        mixed, _ = self.self_attn(h, h, h, attn_mask=future, key_padding_mask=padding, need_weights=self.need_weights)
        return self.head(h + mixed).squeeze(-1)


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DDP(Net(need_weights=faulty))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(5):
        x, y = torch.randn(3, 5, 8, generator=data), torch.randn(3, 5, generator=data)
        padding = torch.zeros(3, 5, dtype=torch.bool)
        padding[0, -1] = True
        if (rank, step) == (2, 3):
            padding[1, 0] = True
        loss = F.mse_loss(model(x, padding)[~padding], y[~padding])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
