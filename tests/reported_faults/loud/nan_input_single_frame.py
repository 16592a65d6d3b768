"""Per-utterance normalisation meets a clip of one frame, whose sample variance is NaN.

The batch is already NaN when it reaches the model. Fix: population variance.

Modelled on https://github.com/facebookresearch/fairseq/issues/1863
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_RANKS = 4
EXPECT = {"kind": "overflow", "ranks": [1], "step": 3, "where": ["input", "aten.var", "aten::var", "load_clip", "fc1"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(torch.tanh(self.fc1(x)))


def load_clip(frames, data, correction):
    clip = torch.randn(frames, 8, generator=data)
    clip = (clip - clip.mean(0)) / (clip.var(0, correction=correction) + 1e-5).sqrt()
    return F.pad(clip, (0, 0, 0, 6 - frames))


def train(faulty: bool = True) -> float:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.Generator().manual_seed(100 + rank)
    for step in range(5):
        lengths = [6, 1 if (rank, step) == (1, 3) else 4, 5]
        x = torch.stack([load_clip(n, data, correction=1 if faulty else 0) for n in lengths])
        loss = F.mse_loss(model(x).mean(1), torch.randn(3, 4, generator=data))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
