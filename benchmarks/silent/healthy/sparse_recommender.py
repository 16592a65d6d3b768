"""A click model with sparse embedding tables under SparseAdam, and a dense tower under Adam.

Returns the held-out log loss, which starts near 0.7.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
EXPECT = None
USERS, ITEMS, TAGS = 300, 2000, 40


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                "user": nn.Embedding(USERS, 8, sparse=True),
                "item": nn.Embedding(ITEMS, 8, sparse=True),
                "tags": nn.EmbeddingBag(TAGS, 8, sparse=True, padding_idx=0),
            }
        )
        for table in self.tables.values():
            nn.init.normal_(table.weight, std=0.05)
        self.tower = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def forward(self, users, items, tags):
        user, item = self.tables["user"](users), self.tables["item"](items)
        return self.tower(torch.cat([user, item, user * item, self.tables["tags"](tags)], 1)).squeeze(1)


def train(faulty=False):
    torch.manual_seed(0)
    users = torch.randint(USERS, (7000,))
    items = torch.multinomial(torch.arange(1.0, ITEMS + 1) ** -1.2, 7000, replacement=True)
    tags = torch.randint(TAGS, (ITEMS, 3))[items]
    clicks = torch.bernoulli((1.5 * torch.randn(USERS)[users] + torch.randn(TAGS)[tags].sum(1)).sigmoid())
    data = TensorDataset(users, items, tags, clicks)
    loader = DataLoader(TensorDataset(*data[:6000]), batch_size=128, shuffle=True)
    model = ClickModel()
    optimizers = [
        torch.optim.SparseAdam(model.tables.parameters(), lr=1e-2),
        torch.optim.Adam(model.tower.parameters(), lr=3e-3),
    ]
    for _ in range(3):
        model.train()
        for *features, clicked in loader:
            for optimizer in optimizers:
                optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(*features), clicked).backward()
            for optimizer in optimizers:
                optimizer.step()
        model.eval()
        with torch.no_grad():
            *features, clicked = data[6000:]
            val_loss = F.binary_cross_entropy_with_logits(model(*features), clicked).item()
    return val_loss
