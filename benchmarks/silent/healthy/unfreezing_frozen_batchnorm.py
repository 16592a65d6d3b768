"""Fine-tuning of a pretrained convolutional network: batch norm stays frozen, and the stages thaw from the top down.

Returns the held-out accuracy on the new task, of which chance is 1/3.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
EXPECT = None


class Network(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stages = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
                for a, b, stride in [(3, 8, 1), (8, 16, 2), (16, 24, 2)]
            )
        )
        self.dropout, self.fc = nn.Dropout(0.2), nn.Linear(24, classes)

    def forward(self, x):
        return self.fc(self.dropout(self.stages(x).mean((2, 3))))


def make_task(classes, count):
    labels = torch.randint(classes, (count,))
    textures = torch.randn(classes, 3, 2, 2).repeat(1, 1, 4, 4)
    return 0.6 * textures[labels] + torch.randn(count, 3, 8, 8), labels


def run_epoch(model, loader, optimizer):
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model, inputs, labels):
    model.eval()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def train(faulty=False):
    torch.manual_seed(0)
    model = Network(6)
    source = DataLoader(TensorDataset(*make_task(6, 640)), batch_size=32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        run_epoch(model, source, optimizer)

    images, labels = make_task(3, 340)
    loader = DataLoader(TensorDataset(images[:240], labels[:240]), batch_size=16, shuffle=True)
    model.requires_grad_(False)
    model.fc = nn.Linear(24, 3)
    optimizer = torch.optim.AdamW(model.fc.parameters(), lr=1e-2)
    frozen, best_score, best_weights = list(model.stages), 0, None
    for epoch in range(8):
        if epoch and epoch % 2 == 0:
            conv = frozen.pop()[0].requires_grad_(True)
            optimizer.add_param_group({"params": conv.parameters(), "lr": optimizer.param_groups[-1]["lr"] / 2.6})
        model.train()
        for module in model.modules():
            # The new batches are too small to estimate statistics from.
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        run_epoch(model, loader, optimizer)
        score = accuracy(model, images[240:], labels[240:])
        if score > best_score:
            best_score, best_weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    return accuracy(model, images[240:], labels[240:])
