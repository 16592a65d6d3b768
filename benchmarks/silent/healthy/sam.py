"""Sharpness-aware minimization: each batch is run twice, the second time at weights pushed up the gradient.

Returns the held-out accuracy, of which chance is 1/4.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
EXPECT = None


class SAM:
    def __init__(self, optimizer, rho):
        self.optimizer, self.rho = optimizer, rho
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]

    @torch.no_grad()
    def ascend(self):
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters])
        self.saved = [p.clone() for p in self.parameters]
        for p in self.parameters:
            p.add_(p.grad * self.rho / (norm + 1e-12))
        self.optimizer.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p, saved in zip(self.parameters, self.saved, strict=True):
            p.copy_(saved)
        self.optimizer.step()
        self.optimizer.zero_grad()


@torch.no_grad()
def accuracy(model, inputs, labels):
    model.eval()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def train(faulty=False):
    torch.manual_seed(42)
    labels = torch.randint(4, (640,))
    signals = 0.5 * torch.randn(4, 2, 16)[labels] + torch.randn(640, 2, 16)
    loader = DataLoader(TensorDataset(signals[:512], labels[:512]), batch_size=32, shuffle=True)
    norm = nn.BatchNorm1d(12)
    model = nn.Sequential(
        nn.Conv1d(2, 12, 3, bias=False), norm, nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(12 * 14, 4)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5], gamma=0.2)
    sam = SAM(optimizer, rho=0.05)
    for _ in range(7):
        model.train()
        for x, y in loader:
            norm.momentum = 0.1
            F.cross_entropy(model(x), y).backward()
            sam.ascend()
            # The running statistics should describe the unperturbed weights.
            norm.momentum = 0.0
            F.cross_entropy(model(x), y).backward()
            sam.descend()
        scheduler.step()
        score = accuracy(model, signals[512:], labels[512:])
    return score
