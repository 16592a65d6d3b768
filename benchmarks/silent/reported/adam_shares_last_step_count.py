"""A fused Adam advances only the step count of the last parameter with a gradient, and uses it for all of them.

The count jumps about when a layer is used only now and then, so the bias correction is wrong. Fix: a count for each.
Evidence: parameters are updated while their own step counts stand still. The counts first differ in effect at step 3.
Returns the distance from the weights that torch's Adam reaches. EXPECT is model-labelled.

Modelled on https://github.com/deepspeedai/DeepSpeed/pull/8471
"""

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 0,
    "last_step": 13,
    "where": ["FusedAdam", "optimizer", "trunk"],
    "says": ["step count", "counter", "bias correction"],
}


class FusedAdam(torch.optim.Optimizer):
    def __init__(self, params, lr, shares_count):
        super().__init__(params, {"lr": lr})
        self.shares_count = shares_count

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        active = [p for p in group["params"] if p.grad is not None]
        for p in active:
            if not self.state[p]:
                self.state[p].update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        for p in active[-1:] if self.shares_count else active:
            self.state[p]["step"] += 1
        for p in active:
            count = self.state[active[-1] if self.shares_count else p]["step"]
            mean = self.state[p]["exp_avg"].lerp_(p.grad, 0.1) / (1 - 0.9**count)
            square = self.state[p]["exp_avg_sq"].lerp_(p.grad.square(), 0.001) / (1 - 0.999**count)
            p.addcdiv_(mean, square.sqrt() + 1e-8, value=-group["lr"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.auxiliary = nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x, with_auxiliary):
        hidden = self.trunk(x).tanh()
        loss = F.mse_loss(self.head(hidden), x[:, :4] - x[:, 4:])
        return loss + F.mse_loss(self.auxiliary(hidden), x[:, :4]) if with_auxiliary else loss


def fit(make_optimizer):
    torch.manual_seed(0)
    model = Net()
    optimizer = make_optimizer(model.parameters())
    for step in range(40):
        optimizer.zero_grad()
        model(torch.randn(32, 8), with_auxiliary=step % 4 == 3).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters())


def train(faulty=True):
    fused = fit(lambda parameters: FusedAdam(parameters, 0.02, shares_count=faulty))
    reference = fit(lambda parameters: torch.optim.Adam(parameters, 0.02))
    return torch.dist(fused, reference).item()
