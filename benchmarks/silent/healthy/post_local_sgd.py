"""Post-local SGD: gradients are averaged during a warmup, and after it only the weights are, every fourth step.

Returns the held-out accuracy, of which chance is 1/4.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

NUM_RANKS = 2
EXPECT = None
WARMUP = 23


@torch.no_grad()
def accuracy(model, inputs, labels):
    model.eval()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def train(faulty=False):
    torch.manual_seed(0)
    labels = torch.randint(4, (760,))
    inputs = 0.7 * torch.randn(4, 16)[labels] + torch.randn(760, 16)
    train_set = TensorDataset(inputs[:640], labels[:640])
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=16, sampler=sampler)
    model = DDP(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)))
    # Each rank stands for a machine of its own.
    subgroup, _ = dist.new_subgroups(group_size=1)
    model.register_comm_hook(PostLocalSGDState(None, subgroup, start_localSGD_iter=WARMUP), post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), PeriodicModelAverager(4, warmup_steps=WARMUP)
    )
    for epoch in range(5):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        score = accuracy(model, inputs[640:], labels[640:])
    return score
