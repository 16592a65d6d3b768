"""Lightning: a convolutional classifier with validation, a one-cycle schedule and a test of the best checkpoint.

Returns the test accuracy, of which chance is 1/5.
"""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

NUM_RANKS = 1
EXPECT = None


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(16 * 9, 5),
        )
        self.accuracy = MulticlassAccuracy(5)

    def forward(self, images):
        return F.log_softmax(self.net(images), dim=1)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.nll_loss(self(images), labels)
        self.log("train_loss", loss)
        return loss

    def evaluate(self, batch, stage):
        images, labels = batch
        log_probs = self(images)
        self.accuracy(log_probs, labels)
        self.log(f"{stage}_loss", F.nll_loss(log_probs, labels))
        self.log(f"{stage}_acc", self.accuracy)

    def validation_step(self, batch, batch_idx):
        self.evaluate(batch, "val")

    def test_step(self, batch, batch_idx):
        self.evaluate(batch, "test")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        total = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=total)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(faulty=False):
    L.seed_everything(7)
    labels = torch.randint(5, (800,))
    images = 0.6 * torch.randn(5, 1, 12, 12)[labels] + torch.randn(800, 1, 12, 12)
    train_set, val_set, test_set = random_split(TensorDataset(images, labels), [600, 100, 100])
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            default_root_dir=folder,
            accelerator="cpu",
            max_epochs=6,
            callbacks=[ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss")],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(Classifier(), DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 50))
        return trainer.test(dataloaders=DataLoader(test_set, 50), ckpt_path="best", verbose=False)[0]["test_acc"]
