"""SAC that steers a point to the origin, with twin critics, Polyak targets and a learned temperature.

Returns the mean distance at the end of an episode, which is about 0.77 at its start.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = None
ENVS, EPISODE = 16, 10


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(2, 4)

    def forward(self, state, deterministic=False):
        mean, log_std = self.net(state).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        raw = mean if deterministic else normal.rsample()
        action = raw.tanh()
        return action, (normal.log_prob(raw) - torch.log(1 - action.square() + 1e-6)).sum(-1, keepdim=True)


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.q1, self.q2 = mlp(4, 1), mlp(4, 1)

    def forward(self, state, action):
        pair = torch.cat([state, action], -1)
        return self.q1(pair), self.q2(pair)


def move(state, action):
    following = (state + 0.3 * action).clamp(-1, 1)
    return following, -3 * following.norm(dim=-1, keepdim=True)


def train(faulty=False):
    torch.manual_seed(0)
    actor, critics = Actor(), Critics()
    targets = copy.deepcopy(critics)
    log_alpha = torch.tensor([-2.0], requires_grad=True)
    opt_actor = torch.optim.Adam(actor.parameters(), lr=2e-3)
    opt_critics = torch.optim.Adam(critics.parameters(), lr=5e-3)
    opt_alpha = torch.optim.Adam([log_alpha], lr=3e-3)
    replay = torch.empty(0, 7)
    for step in range(120):
        if step % EPISODE == 0:
            state = 2 * torch.rand(ENVS, 2) - 1
        with torch.no_grad():
            action = 2 * torch.rand(ENVS, 2) - 1 if step < 20 else actor(state)[0]
        following, reward = move(state, action)
        replay = torch.cat([replay, torch.cat([state, action, reward, following], 1)])
        state = following
        if step < 20:
            continue

        states, actions, rewards, nexts = replay[torch.randint(len(replay), (128,))].split([2, 2, 1, 2], 1)
        alpha = log_alpha.exp().item()
        with torch.no_grad():
            next_actions, next_log_prob = actor(nexts)
            backup = rewards + 0.9 * (torch.min(*targets(nexts, next_actions)) - alpha * next_log_prob)
        opt_critics.zero_grad()
        sum(F.mse_loss(q, backup) for q in critics(states, actions)).backward()
        opt_critics.step()

        proposed, log_prob = actor(states)
        opt_actor.zero_grad()
        (alpha * log_prob - torch.min(*critics(states, proposed))).mean().backward()
        opt_actor.step()

        opt_alpha.zero_grad()
        (-log_alpha * (log_prob.detach() - 2)).mean().backward()
        opt_alpha.step()

        for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
            slow.data.copy_(0.98 * slow.data + 0.02 * fast.data)

    state = 2 * torch.rand(64, 2) - 1
    with torch.no_grad():
        for _ in range(EPISODE):
            state, _ = move(state, actor(state, deterministic=True)[0])
    return state.norm(dim=-1).mean().item()
