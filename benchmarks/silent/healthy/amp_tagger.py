"""A transformer tagger under float16 autocast, with a GradScaler, clipping, and loader workers that add noise.

Returns the held-out accuracy, of which chance is 1/4.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

NUM_RANKS = 1
EXPECT = None


class Frames(Dataset):
    def __init__(self, centres, count, jitter):
        self.labels = torch.randint(4, (count, 10))
        self.frames = centres[self.labels] + torch.randn(count, 10, 12)
        self.jitter = jitter

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.frames[index] + self.jitter * torch.randn(10, 12), self.labels[index]


def train(faulty=False):
    torch.manual_seed(0)
    centres = torch.randn(4, 12)
    train_loader = DataLoader(Frames(centres, 320, jitter=0.2), batch_size=16, shuffle=True, num_workers=2)
    val_loader = DataLoader(Frames(centres, 64, jitter=0.0), batch_size=32)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(nn.Linear(12, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(4):
        model.train()
        for frames, labels in train_loader:
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(frames).transpose(1, 2), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
        scheduler.step()
        model.eval()
        with torch.inference_mode():
            hits = torch.cat([model(frames).argmax(-1) == labels for frames, labels in val_loader])
    return hits.float().mean().item()
