"""Accelerate: a vision transformer, with accumulation, clipping and a linear schedule in a hand-written loop.

Returns the held-out accuracy, of which chance is 1/4.
"""

import math

import huggingface_hub.constants
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset, random_split
from transformers import ViTConfig, ViTForImageClassification, get_scheduler

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None
EPOCHS, ACCUMULATION = 5, 3


def train(faulty=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    set_seed(3)
    labels = torch.randint(4, (420,))
    images = 0.5 * torch.randn(4, 3, 8, 8)[labels] + torch.randn(420, 3, 8, 8)
    train_set, eval_set = random_split(TensorDataset(images, labels), [350, 70])
    train_loader = DataLoader(train_set, batch_size=8, shuffle=True)
    eval_loader = DataLoader(eval_set, batch_size=32)
    config = ViTConfig(
        image_size=8,
        patch_size=4,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        num_labels=4,
    )
    model = ViTForImageClassification(config)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-3)
    total = EPOCHS * math.ceil(len(train_loader) / ACCUMULATION)
    scheduler = get_scheduler("linear", optimizer, num_warmup_steps=5, num_training_steps=total)
    model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
        model, optimizer, train_loader, eval_loader, scheduler
    )
    for _ in range(EPOCHS):
        model.train()
        for pixels, target in train_loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(pixel_values=pixels, labels=target).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        hits = []
        for pixels, target in eval_loader:
            with torch.no_grad():
                predictions = model(pixel_values=pixels).logits.argmax(-1)
            hits.append(accelerator.gather_for_metrics(predictions == target))
    return torch.cat(hits).float().mean().item()
