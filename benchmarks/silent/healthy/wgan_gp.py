"""A Wasserstein GAN with a gradient penalty, and five critic updates for each of the generator.

Returns the distance between the means of fake and real points, which starts near 3.6.
"""

import torch
from torch import nn

NUM_RANKS = 1
EXPECT = None


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def sample_real(count):
    angles = torch.randint(8, (count,)) * torch.pi / 4
    return torch.stack([3 + angles.cos(), angles.sin() - 2], 1) + 0.05 * torch.randn(count, 2)


def gradient_penalty(critic, real, fake):
    mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    scores = critic(mixed)
    (gradient,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
    return (gradient.norm(dim=1) - 1).square().mean()


def train(faulty=False):
    torch.manual_seed(0)
    generator, critic = mlp(8, 2), mlp(2, 1)
    opt_g = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.0, 0.9))
    opt_c = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.0, 0.9))
    for _ in range(50):
        critic.requires_grad_(True)
        for _ in range(5):
            real = sample_real(64)
            with torch.no_grad():
                fake = generator(torch.randn(64, 8))
            loss = critic(fake).mean() - critic(real).mean() + gradient_penalty(critic, real, fake)
            opt_c.zero_grad()
            loss.backward()
            opt_c.step()
        critic.requires_grad_(False)
        opt_g.zero_grad()
        (-critic(generator(torch.randn(64, 8))).mean()).backward()
        opt_g.step()
    with torch.no_grad():
        return torch.dist(generator(torch.randn(512, 8)).mean(0), sample_real(512).mean(0)).item()
