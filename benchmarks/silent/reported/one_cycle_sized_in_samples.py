"""OneCycleLR is given the number of samples as its steps per epoch, and not the number of batches.

The run ends with the warmup barely begun, at a fraction of the intended rate. Fix: steps_per_epoch=len(loader).
Evidence: an epoch ends after 16 of the 512 steps planned for it, and the run after 80 of 2560.
Returns the final error. EXPECT is model-labelled.

Modelled on https://github.com/Lightning-AI/pytorch-lightning/issues/2643
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
# The mismatch may show only when the run ends.
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 0,
    "last_step": 80,
    "where": ["OneCycleLR", "schedule", "lr", "AdamW"],
    "says": ["schedule", "warmup", "warm-up", "learning rate"],
}
EPOCHS = 5


def train(faulty=True):
    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    targets = inputs[:, :4] - inputs[:, 4:]
    dataset = TensorDataset(inputs, targets)
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.02, epochs=EPOCHS, steps_per_epoch=len(dataset if faulty else loader), anneal_strategy="linear"
    )
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            scheduler.step()
    with torch.no_grad():
        return F.mse_loss(model(inputs), targets).item()
