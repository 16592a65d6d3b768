"""Three-fold cross-validation of a tabular regressor at two learning rates, with each trial seeded alike.

Returns the best mean validation error, which starts near 1.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

NUM_RANKS = 1
EXPECT = None
FOLDS = 3


def run_trial(train_set, val_set, lr):
    # With one seed, trials differ only in what is being compared.
    torch.manual_seed(42)
    model = nn.Sequential(nn.Linear(10, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 1))
    criterion = nn.MSELoss()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 64)
    for _ in range(4):
        model.train()
        for x, y in train_loader:
            optimizer.zero_grad()
            criterion(model(x), y.unsqueeze(1)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            error = sum(len(x) * criterion(model(x), y.unsqueeze(1)).item() for x, y in val_loader) / len(val_set)
        scheduler.step(error)
    return error


def train(faulty=False):
    torch.manual_seed(0)
    features = torch.randn(480, 10)
    target = features @ torch.randn(10) + features[:, 0].abs() + 0.3 * torch.randn(480)
    data = TensorDataset(features, (target - target.mean()) / target.std())
    folds = torch.randperm(len(data)).chunk(FOLDS)
    scores = []
    for lr in (1e-3, 5e-3):
        errors = []
        for k in range(FOLDS):
            rest = torch.cat(folds[:k] + folds[k + 1 :])
            errors.append(run_trial(Subset(data, rest.tolist()), Subset(data, folds[k].tolist()), lr))
        scores.append(sum(errors) / FOLDS)
    return min(scores)
