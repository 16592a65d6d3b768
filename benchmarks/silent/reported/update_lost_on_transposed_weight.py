"""The optimizer's in-place update does not reach a weight that is not contiguous.

The report is of Rprop on the MPS backend. Here the fault is planted, as a write to a contiguous copy that is dropped.
Fix: make the weight contiguous. Evidence: the encoder's weight has a gradient and optimizer state, and never moves.
Returns how far that weight has moved. EXPECT is model-labelled.

Modelled on https://github.com/pytorch/pytorch/issues/118117
"""

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 0,
    "where": ["encoder"],
    "says": ["move", "chang", "not updated", "never updated", "contiguous"],
}


class Rprop(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            if not state:
                state.update(prev=torch.zeros_like(p), step_size=torch.full_like(p, group["lr"]))
            agreement = p.grad * state["prev"]
            state["step_size"].mul_(1 + 0.2 * (agreement > 0) - 0.5 * (agreement < 0)).clamp_(1e-6, 1)
            state["prev"] = p.grad * (agreement >= 0)
            # Stands in for a kernel that works on dense memory and does not write its result back.
            p.contiguous().addcmul_(state["prev"].sign(), state["step_size"], value=-1)


class Autoencoder(nn.Module):
    def __init__(self, contiguous):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(12, 4), nn.Linear(4, 12)
        # A clone keeps the strides of the transpose.
        start = self.decoder.weight.detach().t().clone()
        self.encoder.weight = nn.Parameter(start.contiguous() if contiguous else start)

    def forward(self, x):
        return self.decoder(self.encoder(x).tanh())


def train(faulty=True):
    torch.manual_seed(0)
    model = Autoencoder(contiguous=not faulty)
    start = model.encoder.weight.detach().clone()
    optimizer = Rprop(model.parameters(), lr=0.01)
    mixing = torch.randn(4, 12) / 2
    for _ in range(40):
        x = torch.randn(256, 4) @ mixing
        optimizer.zero_grad()
        F.mse_loss(model(x), x).backward()
        optimizer.step()
    return torch.dist(model.encoder.weight, start).item()
