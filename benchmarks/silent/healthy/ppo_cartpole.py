"""PPO on CartPole, with vectorized environments, GAE, minibatch epochs and an annealed learning rate.

Returns the mean length of the last 20 episodes, which is about 22 for a random policy.
"""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

NUM_RANKS = 1
EXPECT = None
ENVS, HORIZON, ITERATIONS = 4, 128, 14
GAMMA, LAMBDA, LR = 0.99, 0.95, 2.5e-3


def layer(inputs, outputs, gain=2**0.5):
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(layer(4, 64), nn.Tanh(), layer(64, 64), nn.Tanh(), layer(64, 2, 0.01))
        self.critic = nn.Sequential(layer(4, 64), nn.Tanh(), layer(64, 64), nn.Tanh(), layer(64, 1, 1.0))

    def value(self, obs):
        return self.critic(obs).squeeze(-1)

    def policy(self, obs):
        return Categorical(logits=self.actor(obs))


def train(faulty=False):
    torch.manual_seed(1)
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1")] * ENVS, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
    )
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=LR, eps=1e-5)
    observations = torch.zeros(HORIZON, ENVS, 4)
    actions, log_probs, rewards, dones, values = (torch.zeros(HORIZON, ENVS) for _ in range(5))
    obs = torch.tensor(envs.reset(seed=1)[0])
    ages, lengths = np.zeros(ENVS), []
    for iteration in range(ITERATIONS):
        optimizer.param_groups[0]["lr"] = LR * (1 - iteration / ITERATIONS)
        for t in range(HORIZON):
            with torch.no_grad():
                policy = agent.policy(obs)
                action = policy.sample()
                observations[t], actions[t] = obs, action
                log_probs[t], values[t] = policy.log_prob(action), agent.value(obs)
            obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            done = terminated | truncated
            obs, rewards[t], dones[t] = torch.tensor(obs), torch.tensor(reward), torch.tensor(done)
            ages += 1
            lengths.extend(ages[done])
            ages[done] = 0

        with torch.no_grad():
            advantages, running, next_value = torch.zeros_like(rewards), 0, agent.value(obs)
            for t in reversed(range(HORIZON)):
                delta = rewards[t] + GAMMA * next_value * (1 - dones[t]) - values[t]
                advantages[t] = running = delta + GAMMA * LAMBDA * (1 - dones[t]) * running
                next_value = values[t]
        rollout = [x.flatten(0, 1) for x in (observations, actions, log_probs, advantages, advantages + values)]

        for _ in range(4):
            for index in torch.randperm(HORIZON * ENVS).chunk(4):
                states, taken, old_log_prob, advantage, returns = (x[index] for x in rollout)
                policy = agent.policy(states)
                ratio = (policy.log_prob(taken.long()) - old_log_prob).exp()
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
                value_loss = 0.5 * (agent.value(states) - returns).square().mean()
                optimizer.zero_grad()
                (policy_loss + 0.5 * value_loss - 0.01 * policy.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
    envs.close()
    return float(np.mean(lengths[-20:]))
