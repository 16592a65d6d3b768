"""DQN on FrozenLake, with a replay buffer, epsilon-greedy exploration and a target network copied at intervals.

Returns the greedy policy's reward, which is 1 if it reaches the goal.
"""

import random
from collections import deque

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = None
STEPS, LEARNING_STARTS = 3000, 1000


def make_network():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))


def encode(states):
    return F.one_hot(torch.as_tensor(states), 16).float()


@torch.no_grad()
def greedy(network, state):
    return network(encode([state])).argmax().item()


def train(faulty=False):
    random.seed(0)
    torch.manual_seed(0)
    env = gym.make("FrozenLake-v1", desc=["SFFF", "FHFF", "FFFF", "HFFG"], is_slippery=False)
    online, target = make_network(), make_network()
    target.load_state_dict(online.state_dict())
    target.eval()
    optimizer = torch.optim.AdamW(online.parameters(), lr=5e-3, amsgrad=True)
    replay = deque(maxlen=5000)
    state, _ = env.reset(seed=0)
    for step in range(STEPS):
        epsilon = max(0.1, 1 - max(0, step - LEARNING_STARTS) / 1500)
        action = random.randrange(4) if random.random() < epsilon else greedy(online, state)
        following, reward, terminated, truncated, _ = env.step(action)
        replay.append((state, action, float(reward), following, float(terminated)))
        state = env.reset()[0] if terminated or truncated else following
        if step < LEARNING_STARTS or step % 8:
            continue
        states, actions, rewards, nexts, ends = map(torch.tensor, zip(*random.sample(replay, 128), strict=True))
        with torch.no_grad():
            expected = rewards + 0.9 * (1 - ends) * target(encode(nexts)).max(1).values
        loss = F.smooth_l1_loss(online(encode(states)).gather(1, actions[:, None]), expected[:, None])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(online.parameters(), 100)
        optimizer.step()
        if step % 160 == 0:
            target.load_state_dict(online.state_dict())

    state, _ = env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        state, reward, terminated, truncated, _ = env.step(greedy(online, state))
    return float(reward)
