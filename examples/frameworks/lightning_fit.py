"""A Lightning script, which starts its own ranks. It knows nothing of probe:

    probe record examples/frameworks/lightning_fit.py --fault
    probe check probe-runs/lightning_fit

With --fault, a target is negative on rank 1 once four steps are done, and the loss takes its logarithm.
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU())
        self.head = nn.Linear(32, 1)

    def training_step(self, batch, _):
        inputs, prices = batch
        if options.fault and (self.global_rank, self.global_step) == (1, 4):
            prices[0] = -1
        loss = nn.functional.mse_loss(self.head(self.body(inputs)), prices.log())
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.log("error", (self.head(self.body(batch[0])) - batch[1].log()).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(96, 16), torch.rand(96, 1) + 1), batch_size=8)
trainer = lightning.Trainer(
    devices=2,
    strategy="ddp",
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regressor(), loader, loader)
print(f"steps done: {trainer.global_step}")
