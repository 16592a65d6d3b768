"""Runs a script of `programs/` as a user would: bare, or recorded through `PROBE_OUTPUT` alone."""

import contextlib
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from programs.losses import read_losses
from recording import slow

import probe

HERE = Path(__file__).parent
PACKAGES = Path(sys.prefix) / "conformance"
LEVELS = ("auto", "module")
# For the stacks whose processes take longest to start. CI has time only for the first.
SLOW_LEVELS = ("auto", slow("module"))
TIMEOUT_S = 280
ENVIRONMENT = {
    "PYTHONPATH": str(PACKAGES),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",
    "WANDB_MODE": "disabled",
}


@dataclass
class Job:
    """A job that has ended. `losses` is by rank, in hexadecimal, so equal means bit-equal. A bare job has no `run`."""

    losses: dict[int, list[str]]
    output: str
    run: probe.Run | None

    @property
    def warnings(self):
        """What probe holds against the job: its findings above `info`, and the lines that it logged."""
        found = [finding.message for finding in self.run.findings if finding.severity != "info"]
        return found + [line for line in self.output.splitlines() if line.startswith("probe: ")]

    @property
    def updated_steps(self):
        """By rank, the steps in which an update was recorded."""
        query = "SELECT rank, list(DISTINCT step) AS steps FROM records WHERE role = 'updated' GROUP BY rank"
        return {row["rank"]: sorted(row["steps"]) for row in self.run.sql(query).to_pylist()}


def run_job(folder, program, *args, level=None, ranks=None, on_ray=False, fails=False):
    """Runs `programs/<program>` in `folder`: alone, on `ranks` under torchrun, or as a driver on a private Ray.

    Without a `level` the job is bare.
    """
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | ENVIRONMENT | _probe_variables(folder, level)
    command = [sys.executable, *_launcher(ranks, on_ray), str(HERE / "programs" / program), *map(str, args)]
    code, output = _run(command, folder, environment)
    assert (code != 0) == fails, output
    run = probe.open(folder / "run") if level else None
    return Job(read_losses(output), output, run)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def kill_tree(process):
    for member in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def _probe_variables(folder, level):
    if level is None:
        return {}
    variables = {"PROBE_OUTPUT": str(folder / "run")}
    if level != "auto":
        config = folder / "probe.toml"
        config.write_text(f'level = "{level}"\n')
        variables["PROBE_CONFIG"] = str(config)
    return variables


def _launcher(ranks, on_ray):
    if on_ray:
        return [str(HERE / "ray_driver.py")]
    if ranks is None:
        return []
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", *options]


def _run(command, folder, environment):
    log = folder / "output.txt"
    with log.open("w") as file:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        code = process.wait(TIMEOUT_S)
    except BaseException as error:
        kill_tree(process)
        error.add_note(log.read_text(errors="replace"))
        raise
    return code, log.read_text(errors="replace")
