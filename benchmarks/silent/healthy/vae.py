"""A variational autoencoder with a summed ELBO and an annealed KL term, tested and sampled after each epoch.

Returns the held-out negative ELBO, which starts near 45.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

NUM_RANKS = 1
EXPECT = None


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU())
        self.mean, self.log_var = nn.Linear(48, 6), nn.Linear(48, 6)
        self.decoder = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 64), nn.Sigmoid())

    def forward(self, x):
        hidden = self.encoder(x)
        mean, log_var = self.mean(hidden), self.log_var(hidden)
        return self.decoder(mean + torch.randn_like(mean) * (log_var / 2).exp()), mean, log_var


def negative_elbo(model, x, beta=1.0):
    reconstruction, mean, log_var = model(x)
    kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum()
    return F.binary_cross_entropy(reconstruction, x, reduction="sum") + beta * kl


def train(faulty=False):
    torch.manual_seed(1)
    patterns = 0.05 + 0.9 * (torch.rand(8, 64) < 0.4)
    data = torch.bernoulli(patterns[torch.randint(8, (900,))])
    train_loader = DataLoader(data[:750], batch_size=32, shuffle=True)
    test_loader = DataLoader(data[750:], batch_size=64)
    model = VAE()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(7):
        model.train()
        for x in train_loader:
            optimizer.zero_grad()
            negative_elbo(model, x, beta=min(1, epoch / 3)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            test_loss = sum(negative_elbo(model, x).item() for x in test_loader) / len(test_loader.dataset)
            model.decoder(torch.randn(16, 6))
    return test_loss
