"""The live verdict under `attach`: how soon a fault is told, and what a look costs early and late in a run."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
# The fork server finds modules only through this variable.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

import torch
from forked import run_ranks
from jobs import batch, llama, loop, rank, seeded
from torch.nn.parallel import DistributedDataParallel

import probe
from probe.analysis.diagnosis import collect_garbage_rarely
from probe.live.world_follower import WorldFollower
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Folder

NUM_LOOKS = 20


def delay_s(folder, num_steps):
    """From the start of the bad step on one of three ranks, to `on_finding` on rank 0."""

    def train():
        def data(step):
            time.sleep(0.1)
            if (step, rank()) == (num_steps, 1):
                (folder / "struck").touch()
            return batch(step) / ((step, rank()) != (num_steps, 1))

        loop(DistributedDataParallel(seeded()), num_steps + 40, data=data)

    run_ranks(train, 3, folder / "run", level="auto", live=True, on_finding=lambda _: (folder / "told").touch())
    return (folder / "told").stat().st_mtime - (folder / "struck").stat().st_mtime


def look_ms(folder, marks, make_step):
    """At each mark: the CPU time of a look at one new step of one rank."""
    found = {}
    follower = WorldFollower("default")
    with probe.attach(folder, level="auto", live=False):
        train_step, done = make_step(), 0
        for mark in marks:
            times_s = []
            while done < mark + NUM_LOOKS:
                train_step()
                done += 1
                if done >= mark:
                    started_s = time.thread_time()
                    follower.look(StoredRun(Folder(folder)))
                    times_s.append(time.thread_time() - started_s)
            found[mark] = 1000 * statistics.median(times_s[1:])
    return found


def tiny_step():
    model = seeded()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return lambda: loop(model, 1, optimizer=optimizer, data=lambda _: torch.randn(6, 8))


def llama_step():
    model = llama(num_hidden_layers=22)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        tokens = torch.randint(0, 64, (2, 16))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="of the long run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    collect_garbage_rarely()
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name
        folder = Path(name, "job")
        delays_s = []
        for num_steps in range(30, 40, 2):
            folder.mkdir()
            delays_s.append(delay_s(folder, num_steps))
            shutil.rmtree(folder)
        print(f"a NaN is told after {min(delays_s):.1f} to {max(delays_s):.1f} s", flush=True)
        print("ms a look, Llama of 22 layers, by step:", look_ms(Path(name, "llama"), [5], llama_step), flush=True)
        marks = [5, options.steps // 10, options.steps]
        print("ms a look, tiny model, by step:", look_ms(Path(name, "long"), marks, tiny_step))


if __name__ == "__main__":
    main()
