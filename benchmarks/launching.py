"""Whole jobs, start to finish: `probe run` beside torchrun, and a rank's extra memory."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHORT_JOB = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(4):
    model(torch.randn(8, 32)).sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""
# One rank, so that the coordinator has the other core. It prints wall seconds per step and its peak memory.
LONG_JOB = f"""
import resource, sys, time
sys.path.insert(0, {str(Path(__file__).parent.absolute())!r})
import contenders
model, train = contenders.make_training("deep")
train(5)
started = time.perf_counter()
train(400)
print("figures", (time.perf_counter() - started) / 400, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""
ATTACHED = "import probe, sys\nwith probe.attach(sys.argv[1]):\n    exec({!r})"


def timed(launcher, program, num_ranks=1):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as unused:
        script = Path(folder, "job.py")
        script.write_text(ATTACHED.format(program) if launcher == "attach" else program)
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        unused.close()
        command = {
            "python": [script],
            "attach": [script, f"{folder}/run"],
            "probe run": ["-m", "probe", "run", "-n", num_ranks, "-o", f"{folder}/run", script],
            "torchrun": [
                "-m",
                "torch.distributed.run",
                f"--nproc-per-node={num_ranks}",
                f"--master-port={port}",
                script,
            ],
        }[launcher]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *map(str, command)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    metrics = done.stdout.partition("figures ")[2].split()[:2]
    return time.perf_counter() - started, *map(float, metrics)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    pairs = [(timed("probe run", SHORT_JOB, 8)[0], timed("torchrun", SHORT_JOB, 8)[0]) for _ in rounds]
    ratios = [own / peer for own, peer in pairs]
    own_s, peer_s = map(statistics.median, zip(*pairs, strict=True))
    print(f"8 ranks: {own_s:.1f} s against {peer_s:.1f} s, ratios {min(ratios):.2f} to {max(ratios):.2f}", flush=True)
    runs = [{name: timed(name, LONG_JOB) for name in ("python", "attach", "probe run")} for _ in rounds]
    for name in ("attach", "probe run"):
        slower = statistics.median(run[name][1] / run["python"][1] for run in runs)
        extra_mb = statistics.median(run[name][2] - run["python"][2] for run in runs)
        print(f"{name}, 400 steps of the deep model: {slower:.2f} times the wall time, {extra_mb:.0f} MB more")


if __name__ == "__main__":
    main()
