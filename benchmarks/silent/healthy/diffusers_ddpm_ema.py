"""Diffusers: an unconditional DDPM, whose EMA weights are swapped in after each epoch to draw seeded samples.

Returns the last epoch's mean loss, which starts above 1.
"""

import huggingface_hub.constants
import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch.utils.data import DataLoader

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None
EPOCHS = 4


def train(faulty=False):
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(160, 1, 2, 2), size=8, mode="bilinear").tanh()
    loader = DataLoader(images, batch_size=8, shuffle=True)
    model = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    ema = EMAModel(model.parameters(), decay=0.999, use_ema_warmup=True, power=0.75)
    noise_scheduler = DDPMScheduler(num_train_timesteps=1000)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.95, 0.999), weight_decay=1e-6)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 8, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        model.train()
        losses = []
        for clean in loader:
            noise = torch.randn_like(clean)
            timesteps = torch.randint(1000, (len(clean),))
            prediction = model(noise_scheduler.add_noise(clean, noise, timesteps), timesteps).sample
            loss = F.mse_loss(prediction, noise)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            ema.step(model.parameters())
            losses.append(loss.item())
        model.eval()
        ema.store(model.parameters())
        ema.copy_to(model.parameters())
        pipeline = DDPMPipeline(unet=model, scheduler=noise_scheduler)
        pipeline.set_progress_bar_config(disable=True)
        pipeline(batch_size=4, generator=torch.Generator().manual_seed(0), num_inference_steps=5, output_type="np")
        ema.restore(model.parameters())
    return sum(losses) / len(losses)
