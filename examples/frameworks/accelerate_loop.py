"""A loop with Accelerate and gradient accumulation. It knows nothing of probe:

    torchrun --nproc-per-node 3 -m probe examples/frameworks/accelerate_loop.py --fault
    probe check probe-runs/accelerate_loop

With --fault, only the main process lowers the learning rate, once three steps are done.
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2, mixed_precision="bf16")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 3))
loader = DataLoader(TensorDataset(torch.randn(110, 16), torch.randint(0, 3, (110,))), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2), loader)

num_steps = 0
for _ in range(2):
    for inputs, labels in loader:
        if num_steps == 3 and (accelerator.is_main_process or not options.fault):
            optimizer.param_groups[0]["lr"] = 1e-3
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        num_steps += accelerator.sync_gradients
    accelerator.print(f"loss: {accelerator.gather(loss.detach()).mean():.3f}")
accelerator.print(f"steps done: {num_steps}")
accelerator.end_training()
