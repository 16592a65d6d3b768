"""A small GPT with top-2 routed experts, a load-balancing loss, a tied head and a cosine schedule set by hand.

Returns the held-out loss, which starts at 3.7.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = None
VOCAB, WIDTH, CONTEXT, EXPERTS, STEPS = 40, 32, 16, 8, 100


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        probs = self.router(tokens).softmax(-1)
        gates, chosen = probs.topk(2)
        gates = gates / gates.sum(-1, keepdim=True)
        out = torch.zeros_like(tokens)
        for i, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == i)
            if len(rows):
                out.index_add_(0, rows, gates[rows, slots, None] * expert(tokens[rows]))
        load = F.one_hot(chosen, EXPERTS).float().mean((0, 1))
        return out.view_as(x), EXPERTS * (load * probs.mean(0)).sum()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = Experts()

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 if self.training else 0.0)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        routed, balance = self.moe(self.norm2(x))
        return x + routed, balance


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        for p in self.parameters():
            if p.ndim > 1:
                nn.init.normal_(p, std=0.02)

    def forward(self, tokens, targets):
        x, balance = self.embed(tokens) + self.position(torch.arange(tokens.shape[1])), 0
        for block in self.blocks:
            x, block_balance = block(x)
            balance = balance + block_balance
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten()), balance


def get_batch(text):
    windows = text[torch.randint(len(text) - CONTEXT, (12, 1)) + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def train(faulty=False):
    torch.manual_seed(1337)
    train_text, val_text = (torch.randint(1, 4, (10000,)).cumsum(0) % VOCAB).split(9000)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(STEPS):
        warmup = min(1, (step + 1) / 10)
        for group in optimizer.param_groups:
            group["lr"] = 6e-3 * warmup * (0.55 + 0.45 * math.cos(math.pi * step / STEPS))
        loss, balance = model(*get_batch(train_text))
        (loss + 0.01 * balance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if step % 25 == 24:
            model.eval()
            with torch.no_grad():
                val_loss = sum(model(*get_batch(val_text))[0].item() for _ in range(4)) / 4
            model.train()
    return val_loss
