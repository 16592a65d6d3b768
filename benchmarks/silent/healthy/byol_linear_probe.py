"""BYOL with a momentum target network, followed by a linear probe on the frozen encoder.

Returns the probe's held-out accuracy, of which chance is 1/5.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
EXPECT = None
EPOCHS = 8


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, outputs))


def augment(x):
    return (x + 0.5 * torch.randn_like(x)) * (torch.rand_like(x) > 0.2)


class BYOL(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.projector, self.predictor = mlp(32, 32), mlp(32, 16), mlp(16, 16)
        self.target = copy.deepcopy(nn.Sequential(self.encoder, self.projector)).requires_grad_(False)

    def regress(self, view, other):
        prediction = self.predictor(self.projector(self.encoder(view)))
        with torch.no_grad():
            projection = self.target(other)
        return 2 - 2 * F.cosine_similarity(prediction, projection).mean()

    def forward(self, first, second):
        return self.regress(first, second) + self.regress(second, first)

    @torch.no_grad()
    def update_target(self, momentum):
        online = [*self.encoder.parameters(), *self.projector.parameters()]
        for slow, fast in zip(self.target.parameters(), online, strict=True):
            slow.data = momentum * slow.data + (1 - momentum) * fast.data


def train(faulty=False):
    torch.manual_seed(0)
    labels = torch.randint(5, (800,))
    inputs = 0.7 * torch.randn(5, 32)[labels] + torch.randn(800, 32)
    loader = DataLoader(TensorDataset(inputs[:660], labels[:660]), batch_size=48, shuffle=True, drop_last=True)
    model = BYOL()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.06, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(EPOCHS):
        momentum = 1 - 0.02 * (1 + math.cos(math.pi * epoch / EPOCHS)) / 2
        for x, _ in loader:
            model(augment(x), augment(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
            model.update_target(momentum)
        scheduler.step()

    encoder, head = model.encoder.eval().requires_grad_(False), nn.Linear(32, 5)
    optimizer = torch.optim.Adam(head.parameters(), lr=1e-2)
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(head(encoder(x)), y).backward()
            optimizer.step()
    with torch.no_grad():
        return (head(encoder(inputs[660:])).argmax(1) == labels[660:]).float().mean().item()
