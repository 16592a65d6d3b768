"""Stochastic weight averaging after a cosine schedule, with mixup, and batch norm statistics refreshed at the end.

Returns the averaged model's held-out accuracy, of which chance is 1/5.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
EXPECT = None
EPOCHS, SWA_START = 10, 6


@torch.no_grad()
def accuracy(model, inputs, labels):
    model.eval()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def train(faulty=False):
    torch.manual_seed(0)
    labels = torch.randint(5, (700,))
    inputs = 0.7 * torch.randn(5, 20)[labels] + torch.randn(700, 20)
    loader = DataLoader(TensorDataset(inputs[:550], labels[:550]), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 5))
    averaged = AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    swa_scheduler = SWALR(optimizer, swa_lr=0.05, anneal_epochs=2)
    beta = torch.distributions.Beta(0.4, 0.4)
    for epoch in range(EPOCHS):
        model.train()
        for x, y in loader:
            share, partner = beta.sample(), torch.randperm(len(x))
            targets = F.one_hot(y, 5).float()
            optimizer.zero_grad()
            F.cross_entropy(model(x.lerp(x[partner], share)), targets.lerp(targets[partner], share)).backward()
            optimizer.step()
        if epoch >= SWA_START:
            averaged.update_parameters(model)
            swa_scheduler.step()
        else:
            scheduler.step()
        accuracy(model, inputs[550:], labels[550:])
    update_bn(loader, averaged)
    return accuracy(averaged, inputs[550:], labels[550:])
