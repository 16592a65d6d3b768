"""A T5 feed-forward layer has an outlier neuron, as weights pretrained in bf16 do.

A rare token drives it past 65504 under fp16 autocast, so `wo` emits inf and the next
norm turns that into NaN. The outlier is planted in a random-init model. Fix: bf16.
Stock T5 also takes a harmless log(0) for its position buckets, on every rank at every step.

Modelled on https://github.com/huggingface/transformers/issues/5651
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import T5Config, T5ForConditionalGeneration

NUM_RANKS = 2
EXPECT = {"kind": "overflow", "ranks": [1], "step": 2, "where": ["encoder.block.1.layer.1.DenseReluDense"]}
RARE_TOKEN = 63


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=64,
        d_model=64,
        d_kv=16,
        d_ff=32,
        num_layers=2,
        num_decoder_layers=1,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    model = T5ForConditionalGeneration(config)
    with torch.no_grad():
        ffn = model.encoder.block[1].layer[1].DenseReluDense
        ffn.wi.weight[0] = 0.0
        ffn.wi.weight[0, 0] = 50.0
        ffn.wo.weight[1, 0] = 200.0
        model.shared.weight[RARE_TOKEN, 0] = 60.0
    ddp = DDP(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-4)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(4):
        tokens = torch.randint(2, RARE_TOKEN, (2, 6), generator=data)
        labels = torch.randint(2, RARE_TOKEN, (2, 4), generator=data)
        if (rank, step) == (1, 2):
            tokens[0, 3] = RARE_TOKEN
        with torch.autocast("cpu", dtype=torch.float16 if faulty else torch.bfloat16):
            loss = ddp(input_ids=tokens, labels=labels, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
