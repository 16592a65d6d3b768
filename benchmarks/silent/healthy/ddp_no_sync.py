"""DDP with a DistributedSampler, accumulation under no_sync, and a validation that is summed over the ranks.

Returns the held-out accuracy, of which chance is 1/5.
"""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

NUM_RANKS = 2
EXPECT = None
EPOCHS, ACCUMULATION = 6, 3


def train(faulty=False):
    torch.manual_seed(0)
    labels = torch.randint(5, (700,))
    images = 0.5 * torch.randn(5, 3, 8, 8)[labels] + torch.randn(700, 3, 8, 8)
    train_set, val_set = TensorDataset(images[:576], labels[:576]), TensorDataset(images[576:], labels[576:])
    sampler = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, batch_size=8, sampler=sampler)
    val_loader = DataLoader(val_set, batch_size=32, sampler=DistributedSampler(val_set, shuffle=False))

    # DDP broadcasts rank 0's weights, so only dropout differs between the ranks.
    torch.manual_seed(1 + dist.get_rank())
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(288, 5)
    )
    model = DDP(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        model.train()
        for i, (x, y) in enumerate(train_loader, 1):
            is_last = i % ACCUMULATION == 0
            with contextlib.nullcontext() if is_last else model.no_sync():
                (F.cross_entropy(model(x), y) / ACCUMULATION).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            hits = sum((model(x).argmax(1) == y).sum() for x, y in val_loader)
        dist.all_reduce(hits)
    return hits.item() / len(val_set)
