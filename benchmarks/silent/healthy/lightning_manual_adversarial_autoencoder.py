"""Lightning with manual optimization: an adversarial autoencoder, whose two optimizers are toggled in turn.

Returns the held-out reconstruction error, which starts near 0.8.
"""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

NUM_RANKS = 1
EXPECT = None


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 48), nn.LeakyReLU(0.2), nn.Linear(48, outputs))


def adversarial_loss(logits, is_prior):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, float(is_prior)))


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.encoder, self.decoder, self.discriminator = mlp(20, 4), mlp(4, 20), mlp(4, 1)

    def training_step(self, batch, batch_idx):
        opt_g, opt_d = self.optimizers()

        self.toggle_optimizer(opt_g)
        codes = self.encoder(batch)
        loss_g = F.mse_loss(self.decoder(codes), batch) + 0.05 * adversarial_loss(self.discriminator(codes), True)
        self.manual_backward(loss_g)
        self.clip_gradients(opt_g, gradient_clip_val=1.0, gradient_clip_algorithm="norm")
        opt_g.step()
        opt_g.zero_grad()
        self.untoggle_optimizer(opt_g)

        self.toggle_optimizer(opt_d)
        real = adversarial_loss(self.discriminator(torch.randn_like(codes)), True)
        fake = adversarial_loss(self.discriminator(codes.detach()), False)
        self.manual_backward((real + fake) / 2)
        opt_d.step()
        opt_d.zero_grad()
        self.untoggle_optimizer(opt_d)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def validation_step(self, batch, batch_idx):
        self.log("val_error", F.mse_loss(self.decoder(self.encoder(batch)), batch))

    def configure_optimizers(self):
        parameters = [*self.encoder.parameters(), *self.decoder.parameters()]
        opt_g = torch.optim.Adam(parameters, lr=5e-3, betas=(0.5, 0.999))
        opt_d = torch.optim.Adam(self.discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
        return [opt_g, opt_d], [torch.optim.lr_scheduler.ExponentialLR(opt_g, 0.9)]


def train(faulty=False):
    L.seed_everything(1)
    data = torch.randn(740, 4) @ torch.randn(4, 20) / 2 + 0.1 * torch.randn(740, 20)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            default_root_dir=folder, accelerator="cpu", max_epochs=5, logger=False, enable_progress_bar=False
        )
        trainer.fit(Autoencoder(), DataLoader(data[:640], 32, shuffle=True), DataLoader(data[640:], 50))
    return trainer.callback_metrics["val_error"].item()
