"""An LSTM language model with tied weights, read in order with truncated BPTT and updated by hand-written SGD.

Returns the held-out loss, which starts at 3.4.
"""

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = None
VOCAB, WIDTH, BPTT = 30, 32, 15


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(VOCAB, WIDTH), nn.Dropout(0.2)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.2)
        self.decoder = nn.Linear(WIDTH, VOCAB)
        self.decoder.weight = self.embed.weight
        nn.init.uniform_(self.embed.weight, -0.3, 0.3)

    def forward(self, tokens, hidden):
        output, hidden = self.lstm(self.drop(self.embed(tokens)), hidden)
        return self.decoder(self.drop(output)).flatten(0, 1), hidden


def make_columns(length, batch_size):
    text = torch.randint(1, 3, (length * batch_size,)).cumsum(0) % VOCAB
    return text.view(batch_size, length).t().contiguous()


def windows(columns):
    for start in range(0, len(columns) - 1, BPTT):
        window = columns[start : start + BPTT + 1]
        yield window[:-1], window[1:].flatten()


@torch.no_grad()
def evaluate(model, columns):
    model.eval()
    hidden, total = None, 0
    for tokens, targets in windows(columns):
        logits, hidden = model(tokens, hidden)
        total += len(tokens) * F.cross_entropy(logits, targets).item()
    return total / (len(columns) - 1)


def train(faulty=False):
    torch.manual_seed(1111)
    train_columns, val_columns = make_columns(520, 12), make_columns(80, 8)
    model = LanguageModel()
    lr, best = 10.0, float("inf")
    for _ in range(5):
        model.train()
        hidden = None
        for tokens, targets in windows(train_columns):
            model.zero_grad()
            logits, hidden = model(tokens, hidden)
            F.cross_entropy(logits, targets).backward()
            hidden = tuple(h.detach() for h in hidden)
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            for p in model.parameters():
                p.data.add_(p.grad, alpha=-lr)
        val_loss = evaluate(model, val_columns)
        if val_loss >= best:
            lr /= 4
        best = min(best, val_loss)
    return best
