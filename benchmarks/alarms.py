"""How often the monitors and the self-check speak up in healthy training on real text."""

import sys
import tempfile
from pathlib import Path

import torch

import probe

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from text_data import learn, passages, small_llama

# seed, learning rate, batch, hidden size, dtype
JOBS = [
    (1, 1e-3, (8, 64), 32, torch.float32),
    (2, 1e-2, (8, 64), 32, torch.float32),
    (3, 3e-3, (2, 32), 32, torch.float32),
    (4, 3e-3, (4, 128), 64, torch.float32),
    (5, 1e-2, (16, 32), 64, torch.float32),
    (6, 1e-2, (4, 32), 32, torch.bfloat16),
]


def alarms(job, num_steps, **capture):
    seed, lr, shape, hidden, dtype = job
    model = small_llama(hidden_size=hidden, intermediate_size=2 * hidden).to(dtype)
    with tempfile.TemporaryDirectory() as folder:
        with probe.attach(folder, **capture):
            learn(model, num_steps, lr=lr, data=lambda step: passages(step, seed, shape))
        return [finding.message for finding in probe.open(folder).findings if finding.severity != "info"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for job in JOBS:
        found = alarms(job, 500, monitors=True), alarms(job, 101, task="self_check", steps="0,100")
        print(f"{job}: {len(found[0])} in 500 monitored steps, {len(found[1])} in 2 self-checked steps", flush=True)
        print(*found[0], *found[1], sep="\n", end="\n" * any(found))
