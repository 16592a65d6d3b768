"""A small Llama that learns real text, byte by byte: Python's own manual."""

import functools
import pydoc_data.topics

import torch
from jobs import llama, rank


@functools.cache
def text():
    return torch.tensor(list(" ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")))


def passages(step, seed=0, shape=(8, 64)):
    chance = torch.Generator().manual_seed(100_000 * seed + 10_000 * rank() + step)
    starts = torch.randint(0, len(text()) - shape[1], (shape[0], 1), generator=chance)
    return text()[starts + torch.arange(shape[1])]


def small_llama(**changes):
    return llama(vocab_size=128, num_key_value_heads=2, **changes)


def learn(model, num_steps, *, lr=3e-3, parameters=None, data=passages, autocast=None):
    """Returns the losses."""
    optimizer, losses = torch.optim.AdamW(parameters or model.parameters(), lr), []
    for step in range(num_steps):
        tokens = data(step)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        losses.append(loss.detach())
    return losses
