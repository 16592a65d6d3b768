"""A model that already has a fresh adapter is wrapped once more, to load a trained one.

The second wrapper lengthens every name, so no stored key matches and the model answers as the base does.
Fix: load the adapter into the bare base. Evidence: a load that takes no key, and an adapter at zero after it.
Returns the error of the loaded model, before it is trained further. EXPECT is model-labelled.

Modelled on https://github.com/huggingface/peft/issues/2115
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 40,
    "where": ["lora", "load_state_dict"],
    "says": ["missing", "unexpected", "not loaded", "strict", "initiali"],
}


class LoraLinear(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, 4, bias=False)
        self.lora_b = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


class Adapted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        # A layer that has an adapter keeps it.
        for name, child in list(model.named_children()):
            if isinstance(child, nn.Linear):
                setattr(model, name, LoraLinear(child.requires_grad_(False)))

    def forward(self, x):
        return self.model(x)


def error(model, size=32):
    x = torch.randn(size, 8)
    return F.mse_loss(model(x), x[:, :4] - x[:, 4:])


def fit(model, steps):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        error(model).backward()
        optimizer.step()


def train(faulty=True):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    model = Adapted(copy.deepcopy(base))
    fit(model, 40)
    stored = {name: value.clone() for name, value in model.state_dict().items() if "lora" in name}

    model = Adapted(Adapted(base) if faulty else base)
    model.load_state_dict(stored, strict=False)
    with torch.no_grad():
        loaded_error = error(model, 256).item()
    fit(model, 20)
    return loaded_error
