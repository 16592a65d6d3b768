"""Two pipeline stages under torch.distributed.pipelining, with four microbatches on a 1F1B schedule.

Returns the last epoch's mean loss on the last stage, which starts at 1.8, and 0 on the first.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 2
EXPECT = None


def train(faulty=False):
    torch.manual_seed(0)
    rank = dist.get_rank()
    labels = torch.randint(6, (640,))
    inputs = 0.8 * torch.randn(6, 16)[labels] + torch.randn(640, 16)
    # The stage with the inputs and the stage with the labels must shuffle alike.
    order = torch.Generator().manual_seed(1)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=32, shuffle=True, drop_last=True, generator=order)
    parts = [
        nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 32)),
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 6)),
    ]
    stage = PipelineStage(parts[rank], rank, NUM_RANKS, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.CrossEntropyLoss())
    optimizer = torch.optim.AdamW(parts[rank].parameters(), lr=3e-3)
    for _ in range(4):
        epoch_loss = 0.0
        for x, y in loader:
            optimizer.zero_grad()
            if stage.is_first:
                schedule.step(x)
            else:
                losses = []
                schedule.step(target=y, losses=losses)
                epoch_loss += torch.stack(losses).mean().item()
            optimizer.step()
    return epoch_loss / len(loader)
