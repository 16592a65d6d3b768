"""A job of 200,000 steps: time, bytes and memory along the way, for the recorder, the watcher and `probe check`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import psutil
import torch
from killing import watcher_of
from torch import nn

import probe

NUM_PARTS = 10
EVALUATE_EVERY = 500
EVALUATION_BATCHES = 50
CHECKPOINT_EVERY = 2000
MAX_GROWTH = 1.25


class Captioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x, captions):
        return self.layers(x)


class Job:
    """No learning rate or caption comes twice, and few shapes do."""

    def __init__(self, num_steps, folder):
        torch.manual_seed(0)
        self.model = Captioned()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, num_steps)
        self.checkpoint = Path(folder, "checkpoint.pt")

    def loss(self):
        x = torch.randn(*torch.randint(1, 24, (2,)).tolist(), 8)
        captions = [os.urandom(20).hex() for _ in range(4)]
        return (self.model(x, captions) - x - torch.randn_like(x)).square().mean()

    def step(self, number):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
        self.schedule.step()
        if number % EVALUATE_EVERY == 0:
            with torch.no_grad():
                probe.log(evaluation=sum(self.loss() for _ in range(EVALUATION_BATCHES)))
        if number % CHECKPOINT_EVERY == 0:
            torch.save((self.model.state_dict(), self.optimizer.state_dict()), self.checkpoint)


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*.parquet"))


def train(folder, num_steps, level):
    """Yields the metrics of each part. The run is checked as it stands, while the job waits."""
    job, process, run = Job(num_steps, folder), psutil.Process(), Path(folder, "run")
    steps_per_part = num_steps // NUM_PARTS
    os.environ |= {"WATCHED_RUN": str(run), "XDG_CACHE_HOME": folder}
    with probe.attach(run, level=level):
        for end in range(steps_per_part, num_steps + 1, steps_per_part):
            started_s, written = time.process_time(), process.io_counters().write_chars
            for number in range(end - steps_per_part, end):
                job.step(number)
            metrics = {
                "ms a step": 1000 * (time.process_time() - started_s) / steps_per_part,
                "kB written a step": (process.io_counters().write_chars - written) / steps_per_part / 1000,
                "MB resident": process.memory_info().rss / 1e6,
                "MB resident in the watcher": watcher_of(run).memory_info().rss / 1e6,
            }
            if end in (2 * steps_per_part, num_steps // 2, num_steps):
                metrics |= check(run, end)
            yield end, metrics
    print(f"\n{size_of(run) / num_steps / 1000:.2f} kB a step are kept. {probe.open(run)}")


def check(run, num_steps):
    """In a process that a small one has started, since a child's peak memory counts its parent's."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN); print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, sys.executable, "-m", "probe", "check", run]
    # With an empty cache, so that it reads the whole run.
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache})
    cpu_s, peak_kb = map(float, output.split())
    return {"check: ms a step": 1000 * cpu_s / num_steps, "check: peak MB": peak_kb / 1000}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--level", default="module")
    options = parser.parse_args()
    torch.set_num_threads(1)
    series = {}
    with tempfile.TemporaryDirectory() as folder:
        for step, metrics in train(folder, options.steps, options.level):
            print(f"step {step:,}:", ", ".join(f"{value:.4g} {name}" for name, value in metrics.items()), flush=True)
            for name, value in metrics.items():
                series.setdefault(name, []).append(value)
    grown = []
    for name, values in series.items():
        half = len(values) // 2
        if statistics.median(values[-half:]) > MAX_GROWTH * statistics.median(values[:half]):
            grown.append(name)
    if grown:
        sys.exit(f"not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()
