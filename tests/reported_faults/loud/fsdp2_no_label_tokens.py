"""One rank draws a batch of prompts only, so its token-averaged loss is 0/0.

The division happens outside every module, and FSDP2's reduce-scatter carries the NaN
into all shards. Fix: clamp the token count to at least one.

Modelled on https://github.com/allenai/OLMo-core/pull/657
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

NUM_RANKS = 3
EXPECT = {"kind": "overflow", "ranks": [2], "step": 2, "where": ["aten.div", "aten::div", "DivBackward", "token_mean"]}


def token_mean(per_token, supervised, clamp):
    count = supervised.sum()
    return (per_token * supervised).sum() / (count.clamp(min=1) if clamp else count)


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=48,
            hidden_size=24,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=16,
        )
    )
    mesh = init_device_mesh("cpu", (NUM_RANKS,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        tokens = torch.randint(0, 48, (2, 9), generator=data)
        prompt_length = 8 if (rank, step) == (2, 2) else 3
        supervised = (torch.arange(8) >= prompt_length).float().expand(2, 8)
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        per_token = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
        loss = token_mean(per_token, supervised, clamp=not faulty)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
