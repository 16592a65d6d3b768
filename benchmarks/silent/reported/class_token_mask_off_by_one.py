"""The class token is appended to the text, but its entry in the padding mask is put in front.

The mask is off by one: the class token attends to the first pad, and not to itself. Fix: extend the mask on the right.
Evidence: the masked positions are not those that hold the padding token.
Returns the attention that the class token pays to padding. EXPECT is model-labelled.

Modelled on https://github.com/mlfoundations/open_clip/issues/549
"""

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {"kind": None, "ranks": [0], "step": 0, "where": ["attention", "TextEncoder"], "says": ["mask", "padding"]}
PAD, LENGTH = 0, 8


class TextEncoder(nn.Module):
    def __init__(self, mask_padding):
        super().__init__()
        self.mask_padding = mask_padding
        self.embed, self.head = nn.Embedding(16, 16), nn.Linear(16, 2)
        self.class_token = nn.Parameter(torch.randn(1, 1, 16))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, text):
        x = torch.cat([self.embed(text), self.class_token.expand(len(text), -1, -1)], 1)
        hidden = F.pad(text == PAD, self.mask_padding, value=False)
        pooled, weights = self.attention(x[:, -1:], x, x, key_padding_mask=hidden)
        return self.head(pooled[:, 0]), weights[:, 0]


def draw(size):
    text = torch.randint(1, 16, (size, LENGTH))
    text[torch.arange(LENGTH) >= torch.randint(2, LENGTH, (size, 1))] = PAD
    return text, (2 * (text >= 8).sum(1) > (text != PAD).sum(1)).long()


def train(faulty=True):
    torch.manual_seed(0)
    model = TextEncoder((1, 0) if faulty else (0, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(40):
        text, labels = draw(32)
        optimizer.zero_grad()
        F.cross_entropy(model(text)[0], labels).backward()
        optimizer.step()
    text, _ = draw(256)
    with torch.no_grad():
        weights = model(text)[1]
    return (weights[:, :-1] * (text == PAD)).sum(1).mean().item()
