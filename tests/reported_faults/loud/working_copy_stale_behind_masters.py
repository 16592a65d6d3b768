"""Mixed precision in Megatron's manner: the optimizer holds fp32 masters, and the model bf16 copies of them.

From step 3, one rank stops refreshing one copy. The masters stay equal on all ranks, and the weights
that the forward pass uses do not. Fix: refresh every copy.

Modelled on a fault planted in Megatron-Core 0.16.
"""

import torch
import torch.distributed as dist
from torch import nn

NUM_RANKS = 3
EXPECT = {"kind": "divergence", "ranks": [1], "step": 3, "last_step": 4, "where": ["0.weight"]}


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).bfloat16()
    masters = {name: p.detach().float().requires_grad_() for name, p in model.named_parameters()}
    for name, p in model.named_parameters():
        p.main_param = masters[name]
    optimizer = torch.optim.Adam(masters.values(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(7):
        loss = model(torch.randn(6, 8, generator=data).bfloat16()).float().square().mean()
        loss.backward()
        flat = torch.cat([p.grad.float().flatten() for p in model.parameters()])
        dist.all_reduce(flat)
        for master, piece in zip(masters.values(), flat.split([m.numel() for m in masters.values()]), strict=False):
            master.grad = piece.view_as(master)
        optimizer.step()
        model.zero_grad()
        for name, p in model.named_parameters():
            if not (faulty and rank == 1 and step >= 3 and name == "0.weight"):
                p.data.copy_(masters[name])
    return loss.item()
