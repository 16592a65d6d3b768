"""The image decoder gives BGR, while the normalization and the code that later uses the model take RGB for granted.

The model is trained with red and blue swapped. Fix: decode to RGB.
Evidence: the normalized input's first and last channels have means of -0.4 and 0.4, and not of zero.
Returns the accuracy on RGB images. EXPECT is model-labelled.

Modelled on https://github.com/open-mmlab/mmselfsup/pull/210
"""

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {"kind": None, "ranks": [0], "step": 0, "where": ["input", "stem"], "says": ["channel", "bgr", "normaliz"]}
MEAN, STD = torch.tensor([0.48, 0.45, 0.40]).view(3, 1, 1), 0.2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.stem(x).relu().mean((2, 3)))


def load(size, order):
    labels = torch.randint(3, (size,))
    tint = 0.2 * (F.one_hot(labels, 3) - 1 / 3)[..., None, None]
    images = MEAN + tint + 0.17 * torch.randn(size, 3, 6, 6)
    decoded = images.flip(1) if order == "bgr" else images
    return (decoded - MEAN) / STD, labels


def train(faulty=True):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(40):
        images, labels = load(32, "bgr" if faulty else "rgb")
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels = load(256, "rgb")
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()
