"""Discrete SAC weighs the next values by the policy's probabilities, and then takes their mean over the actions.

The expectation is divided by the number of actions, so the critic all but ignores the future. Fix: sum over them.
Evidence: a mean along the dimension on which the softmax's weights already add up to one.
Returns the critic's mean value, which should be near 2.5. EXPECT is model-labelled.

Modelled on https://github.com/p-christ/Deep-Reinforcement-Learning-Algorithms-with-PyTorch/issues/54
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = {
    "kind": None,
    "ranks": [0],
    "step": 0,
    "where": ["mean", "soft_value"],
    "says": ["expectation", "weighted", "probabilit"],
}
STATES, ACTIONS, GAMMA, ALPHA = 6, 4, 0.7, 0.05


def soft_value(logits, q, faulty):
    terms = logits.softmax(1) * (q - ALPHA * logits.log_softmax(1))
    return terms.mean(1) if faulty else terms.sum(1)


def train(faulty=True):
    torch.manual_seed(0)
    actor, critic = (nn.Sequential(nn.Embedding(STATES, 16), nn.Tanh(), nn.Linear(16, ACTIONS)) for _ in range(2))
    target = copy.deepcopy(critic).requires_grad_(False)
    for_actor, for_critic = (torch.optim.Adam(net.parameters(), lr=0.03) for net in (actor, critic))
    for _ in range(80):
        state, action = torch.randint(STATES, (64,)), torch.randint(ACTIONS, (64,))
        following = (state + action) % STATES
        reward = (following < 2).float()
        with torch.no_grad():
            backup = reward + GAMMA * soft_value(actor(following), target(following), faulty)
        q = critic(state)
        for_critic.zero_grad()
        F.mse_loss(q.gather(1, action[:, None]).squeeze(1), backup).backward()
        for_critic.step()
        for_actor.zero_grad()
        (-soft_value(actor(state), q.detach(), faulty).mean()).backward()
        for_actor.step()
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.3)
    return critic(torch.arange(STATES)).mean().item()
