"""The script makes state_dict return only the adapter, and the saving code filters that result again.

The first filter strips the adapter's name from the keys, and the second looks for that name, so the file is empty.
Fix: leave state_dict alone. Evidence: a saved state with none of the trained weights, which then loads as nothing.
Returns the error of the exported model. EXPECT is model-labelled.

Modelled on https://github.com/tloen/alpaca-lora/issues/539
"""

import copy
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
# The save follows the last update, so it may be dated to that step or to the next.
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 39,
    "where": ["lora", "save", "state_dict"],
    "says": ["empty", "missing", "not saved", "not loaded"],
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4).requires_grad_(False)
        adapter = nn.Sequential(nn.Linear(8, 4, bias=False), nn.Linear(4, 4, bias=False))
        nn.init.zeros_(adapter[1].weight)
        self.lora = nn.ModuleDict({"default": adapter})

    def forward(self, x):
        return self.base(x) + self.lora["default"](x)


def adapter_state(state):
    return {name.replace("lora.default.", "lora."): value for name, value in state.items() if "lora.default." in name}


def error(model, size=32):
    x = torch.randn(size, 8)
    return F.mse_loss(model(x), x[:, :4] - x[:, 4:])


def train(faulty=True):
    torch.manual_seed(0)
    model = Model()
    served = copy.deepcopy(model)
    if faulty:
        full_state = model.state_dict
        model.state_dict = lambda *args, **kwargs: adapter_state(full_state(*args, **kwargs))
    optimizer = torch.optim.Adam(model.lora.parameters(), lr=0.05)
    for _ in range(40):
        optimizer.zero_grad()
        error(model).backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(adapter_state(model.state_dict()), f"{folder}/adapter.bin")
        stored = torch.load(f"{folder}/adapter.bin")
    served.load_state_dict({name.replace("lora.", "lora.default."): v for name, v in stored.items()}, strict=False)
    with torch.no_grad():
        return error(served.eval(), 256).item()
