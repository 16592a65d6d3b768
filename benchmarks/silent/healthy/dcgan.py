"""A DCGAN with batch norm in both networks, which draws samples from fixed noise as it goes.

Returns the distance between the mean fake and the mean real image, which starts near 0.6.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

NUM_RANKS = 1
EXPECT = None


def init_weights(module):
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight, 0.0, 0.02)
    elif isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight, 1.0, 0.02)
        nn.init.zeros_(module.bias)


def train(faulty=False):
    torch.manual_seed(999)
    ramp = torch.linspace(-1.5, 1.5, 16).expand(16, 16)
    images = (ramp + 0.4 * torch.randn(500, 1, 1, 1) + 0.1 * torch.randn(500, 1, 16, 16)).tanh()
    generator = nn.Sequential(
        nn.ConvTranspose2d(16, 32, 4, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(True),
        nn.ConvTranspose2d(32, 16, 4, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(True),
        nn.ConvTranspose2d(16, 1, 4, 2, 1, bias=False),
        nn.Tanh(),
    ).apply(init_weights)
    discriminator = nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1, bias=False),
        nn.LeakyReLU(0.2, True),
        nn.Conv2d(8, 16, 4, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.LeakyReLU(0.2, True),
        nn.Conv2d(16, 1, 4, bias=False),
        nn.Sigmoid(),
    ).apply(init_weights)
    criterion = nn.BCELoss()
    opt_d = torch.optim.Adam(discriminator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    opt_g = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    fixed_noise = torch.randn(64, 16, 1, 1)
    loader = DataLoader(images, batch_size=32, shuffle=True)
    for _ in range(7):
        for real in loader:
            label = torch.ones(len(real))
            discriminator.zero_grad()
            criterion(discriminator(real).view(-1), label).backward()
            fake = generator(torch.randn(len(real), 16, 1, 1))
            criterion(discriminator(fake.detach()).view(-1), label.fill_(0)).backward()
            opt_d.step()

            generator.zero_grad()
            criterion(discriminator(fake).view(-1), label.fill_(1)).backward()
            opt_g.step()
        with torch.no_grad():
            samples = generator(fixed_noise)
    return (samples.mean(0) - images.mean(0)).abs().mean().item()
