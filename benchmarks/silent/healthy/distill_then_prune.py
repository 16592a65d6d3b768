"""A teacher is trained and distilled into a student, which is then pruned by magnitude in rounds and fine-tuned.

Returns the pruned student's held-out accuracy, of which chance is 1/6.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

NUM_RANKS = 1
EXPECT = None
TEMPERATURE = 3.0


@torch.no_grad()
def accuracy(model, inputs, labels):
    model.eval()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def fit(model, loader, held_out, epochs, lr, teacher=None):
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(epochs):
        model.train()
        for inputs, labels in loader:
            optimizer.zero_grad()
            logits = model(inputs)
            loss = F.cross_entropy(logits, labels)
            if teacher is not None:
                with torch.no_grad():
                    soft = F.softmax(teacher(inputs) / TEMPERATURE, dim=1)
                kl = F.kl_div(F.log_softmax(logits / TEMPERATURE, dim=1), soft, reduction="batchmean")
                loss = 0.3 * loss + 0.7 * TEMPERATURE**2 * kl
            loss.backward()
            optimizer.step()
        accuracy(model, *held_out)


def train(faulty=False):
    torch.manual_seed(0)
    labels = torch.randint(6, (760,))
    inputs = 0.7 * torch.randn(6, 24)[labels] + torch.randn(760, 24)
    loader = DataLoader(TensorDataset(inputs[:600], labels[:600]), batch_size=32, shuffle=True)
    held_out = inputs[600:], labels[600:]

    teacher = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 6))
    fit(teacher, loader, held_out, epochs=3, lr=3e-3)
    teacher.eval()
    student = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 6))
    fit(student, loader, held_out, epochs=3, lr=5e-3, teacher=teacher)

    weights = [(student[0], "weight"), (student[3], "weight")]
    for _ in range(3):
        prune.global_unstructured(weights, prune.L1Unstructured, amount=0.3)
        fit(student, loader, held_out, epochs=2, lr=1e-3)
    for module, name in weights:
        prune.remove(module, name)
    return accuracy(student, *held_out)
