"""Jobs that probe does not launch: torchrun, Ray Train, and a user's own actors."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap

import pytest
import ray
import torch.distributed as dist
from hosts import wait_until
from jobs import batch, column, loop, rank, rows, seeded, verdict
from torch.nn.parallel import DistributedDataParallel as DDP

import probe

SCRIPT = """
import os, signal, sys, time
os.environ["SET_BEFORE_TORCH"] = str("torch" not in sys.modules)
import torch.distributed as dist
from jobs import batch, loop, rank, seeded
from torch.nn.parallel import DistributedDataParallel as DDP

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{restarts}", None, 3, int(os.environ["RANK"]))
model = DDP(seeded())
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@contextlib.contextmanager
def torchrun(folder, body, *args, restarts=0):
    (folder / "train.py").write_text(SCRIPT + textwrap.dedent(body))
    options = ["--nproc-per-node=3", f"--master-port={free_port()}", f"--max-restarts={restarts}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "probe", *args]
    agent = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    try:
        yield agent
    finally:
        agent.terminate()
        agent.wait()


def test_an_unmodified_script_under_torchrun_with_a_restart(tmp_path):
    body = """
    def before(step):
        if (restarts, step) == (0, 2):
            os.kill(os.getpid(), signal.SIGKILL) if rank() == 1 else time.sleep(60)

    loop(model, 4, before=before, data=lambda step: batch(step) / ((rank(), step) != (2, 3)))
    print(__name__, sys.argv, os.environ["SET_BEFORE_TORCH"])
    dist.destroy_process_group()
    """
    with torchrun(tmp_path, body, "train.py", "--level", "7", restarts=1) as agent:
        assert "__main__ ['train.py', '--level', '7'] True" in agent.communicate()[0] and agent.returncode == 0
    first, second = (probe.open(tmp_path / "probe-runs/train", attempt=attempt) for attempt in (0, 1))
    assert verdict(first) == ("crash", 2, [1]) and verdict(second) == ("overflow", 3, [2])


def test_a_job_that_hangs_is_judged_while_it_does(tmp_path):
    body = "loop(model, before=lambda step: (rank(), step) == (1, 1) and dist.recv(batch(0), 0))"
    with torchrun(tmp_path, body, "--level=step", "-o", "run", "train.py") as agent:
        wait_until(lambda: (tmp_path / "run/journal").exists() and not probe.open(tmp_path / "run").ok)
        wait_until(lambda: verdict(probe.open(tmp_path / "run")) == ("hang", 1, [1]), 10)
        done = subprocess.run(
            [sys.executable, "-m", "probe", "check", tmp_path / "run"], capture_output=True, text=True
        )
        assert done.returncode == 1 and done.stdout.startswith("hang at step 1") and agent.poll() is None


def test_ray_train_with_a_restart(cluster, tmp_path):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer, prepare_model

    def train():
        is_first = not (tmp_path / "run").exists()
        dist.barrier()
        with probe.attach(tmp_path / "run"):
            model = prepare_model(seeded())
            loop(
                model,
                before=lambda step: 1 / ((is_first, rank(), step) != (True, 0, 1)),
                data=lambda step: batch(step) / ((rank(), step) != (1, 2)),
            )

    environment = {"env_vars": {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}}
    settings = RunConfig(storage_path=str(tmp_path), failure_config=FailureConfig(1), worker_runtime_env=environment)
    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.1})
    TorchTrainer(train, scaling_config=scaling, run_config=settings, torch_config=TorchConfig("gloo")).fit()
    assert verdict(probe.open(tmp_path / "run", attempt=0)) == ("crash", 1, [0])
    assert verdict(probe.open(tmp_path / "run", attempt=1)) == ("overflow", 2, [1])


@pytest.mark.parametrize("names", [("actor", "critic"), (None, None)])
def test_two_groups_of_ones_own_actors_are_two_worlds_of_one_run(cluster, tmp_path, names):
    path = list(sys.path)

    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(path)}})
    class Worker:
        def start(self, group, number):
            dist.init_process_group("gloo", f"file://{tmp_path}/store{group}", None, 2, number)
            self.recording = contextlib.ExitStack()
            self.recording.enter_context(probe.attach(tmp_path / "run", world=names[group], save="fc2.bias"))
            self.model, self.is_faulty = DDP(seeded()), (group, number) == (1, 1)

        def train(self):
            loop(self.model, data=lambda step: batch(step) / (not self.is_faulty or step != 1))

        def stop(self):
            self.recording.close()

    groups = [[Worker.remote() for _ in range(2)] for _ in range(2)]
    for group, workers in enumerate(groups):
        ray.get([worker.start.remote(group, number) for number, worker in enumerate(workers)])
    for method in ("train", "stop"):
        ray.get([getattr(worker, method).remote() for workers in groups for worker in workers])
    run, worlds = probe.open(tmp_path / "run"), names if names[0] else ("default", "default-2")
    assert verdict(run) == ("overflow", 1, [1]) and run.findings[0].evidence["world"] == worlds[1]
    assert rows(run, "SELECT DISTINCT attempt, world, rank FROM records ORDER BY ALL") == [
        (0, world, number) for world in worlds for number in range(2)
    ]
    assert column(run, "SELECT count(*) FROM aligned WHERE num_joined <> num_expected") == [0]
    assert run.tensor("fc2.bias", world=worlds[0], step=2).shape == (4,)
    with pytest.raises(probe.ProbeError, match="Give one of them as world"):
        run.tensor("fc2.bias")
