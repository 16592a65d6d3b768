"""The training forward goes through `.module`, so DDP never arms its gradient reduction.

Every rank steps on local gradients, without any error. Fix: call the wrapper.

Modelled on https://github.com/huggingface/trl/issues/7245
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import GPT2Config, GPT2LMHeadModel

NUM_RANKS = 3
EXPECT = {"kind": "divergence", "ranks": [0, 1, 2], "step": 0, "where": ["transformer.", "all_reduce", "allreduce"]}


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=48, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = DDP(GPT2LMHeadModel(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(100 + rank)
    for _step in range(3):
        tokens = torch.randint(0, 48, (2, 8), generator=data)
        policy = model.module if faulty else model
        loss = policy(input_ids=tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
