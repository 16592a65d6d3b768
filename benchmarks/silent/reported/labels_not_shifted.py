"""The decoder's inputs and its labels are the same tokens, with no shift between them.

The model learns to copy its input, so the loss falls almost to zero. Fix: feed the labels shifted right by one.
Evidence: the targets of the loss are bit-equal to the decoder's input. The report's model is written in JAX.
Returns the share of right tokens in a greedy decoding. EXPECT is model-labelled.

Modelled on https://github.com/ayaka14732/bart-base-jax/pull/6
"""

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 0,
    "where": ["cross_entropy", "nll_loss", "loss", "input", "Seq2Seq"],
    "says": ["shift", "copy", "leak", "same tokens", "equal to the input"],
}
START = 0


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 16), nn.Linear(48, 12)
        self.encoder, self.decoder = nn.GRU(16, 48, batch_first=True), nn.GRU(16, 48, batch_first=True)

    def forward(self, source, decoder_input):
        _, state = self.encoder(self.embed(source))
        return self.head(self.decoder(self.embed(decoder_input), state)[0])


def draw(size):
    source = torch.randint(1, 12, (size, 4))
    return source, source.flip(1)


def train(faulty=True):
    torch.manual_seed(0)
    model = Seq2Seq()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(120):
        source, labels = draw(32)
        decoder_input = labels if faulty else F.pad(labels[:, :-1], (1, 0), value=START)
        loss = F.cross_entropy(model(source, decoder_input).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    source, labels = draw(128)
    decoded = torch.full((128, 1), START)
    with torch.no_grad():
        for _ in range(4):
            decoded = torch.cat([decoded, model(source, decoded)[:, -1:].argmax(-1)], 1)
    return (decoded[:, 1:] == labels).float().mean().item()
