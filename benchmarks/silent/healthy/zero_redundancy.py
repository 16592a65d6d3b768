"""DDP with Adam's state sharded by ZeroRedundancyOptimizer, and gathered on rank 0 for a checkpoint in each epoch.

Returns the held-out error, which starts near 0.6.
"""

import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

NUM_RANKS = 2
EXPECT = None


def train(faulty=False):
    torch.manual_seed(0)
    inputs = torch.randn(740, 12)
    targets = (inputs @ torch.randn(12, 3) / 2).tanh()
    train_set = TensorDataset(inputs[:640], targets[:640])
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=16, sampler=sampler)
    network = nn.Sequential(
        nn.Linear(12, 48), nn.LayerNorm(48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 3)
    )
    model = DDP(network, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=5e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    with tempfile.TemporaryDirectory() as folder:
        for epoch in range(5):
            sampler.set_epoch(epoch)
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
            scheduler.step()
            model.eval()
            with torch.no_grad():
                error = F.mse_loss(network(inputs[640:]), targets[640:]).item()
            optimizer.consolidate_state_dict(to=0)
            if dist.get_rank() == 0:
                torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/last.pt")
            dist.barrier()
    return error
