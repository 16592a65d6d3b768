"""`PROBE_OUTPUT`: unchanged scripts that never import probe."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import ray
import torch
from hosts import wait_until
from jobs import batch, column, loop, rank, seeded, verdict
from test_frameworks import free_port

import probe

FAULTS = {"overflow": ("overflow", 2, [1]), "divergence": ("divergence", 2, [1]), "hang": ("hang", 2, [1])}
PATHS = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
TRAIN = """
import os, time
import torch.distributed as dist
from jobs import batch, loop, rank, seeded
from torch.nn.parallel import DistributedDataParallel

def train(fault, until):
    def before(step):
        if (fault, step, rank()) == ("divergence", 2, 1):
            model.module.fc1.weight.data[0, 0] += 1
        if (fault, step, rank()) == ("hang", 2, 1):
            dist.recv(batch(0), 0)

    model = DistributedDataParallel(seeded())
    loop(model, 5, before=before, data=lambda step: batch(step) / ((fault, step, rank()) != ("overflow", 2, 1)))
    while not os.path.exists(until):
        time.sleep(0.1)
"""


def python(folder, source, **variables):
    (folder / "script.py").write_text(textwrap.dedent(source))
    environment = os.environ | PATHS | {"PROBE_OUTPUT": "run"} | variables
    return subprocess.run([sys.executable, "script.py"], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_told_live_under_torchrun(tmp_path, fault):
    (tmp_path / "train.py").write_text(f"{TRAIN}\ndist.init_process_group('gloo')\ntrain({fault!r}, 'enough')")
    options = ["--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    line = [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]
    environment = os.environ | PATHS | {"PROBE_OUTPUT": "run"}
    with subprocess.Popen(line, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as agent:
        try:
            told = next(line for line in agent.stderr if line.startswith("probe: "))
            assert told.startswith(f"probe: {fault} at step 2") and agent.poll() is None
            (tmp_path / "enough").touch()
            assert fault == "hang" or agent.wait(60) == 0
            run = probe.open(tmp_path / "run")
            assert verdict(run) == FAULTS[fault] and run._stored.attempts == [0]
            assert run._stored.ranks[0].manifest.config["level"] == "auto"
        finally:
            agent.terminate()
            agent.communicate()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_told_live_under_ray_train(cluster, tmp_path, fault):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    def train():
        log = os.open(tmp_path / f"log-{rank()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 2)
        exec(TRAIN, defined := {})
        defined["train"](fault, tmp_path / "enough")

    def fit():
        with contextlib.suppress(Exception):
            TorchTrainer(train, scaling_config=scaling, run_config=settings, torch_config=TorchConfig("gloo")).fit()

    variables = PATHS | {"PROBE_OUTPUT": str(tmp_path / "run")}
    settings = RunConfig(storage_path=str(tmp_path), worker_runtime_env={"env_vars": variables})
    scaling = ScalingConfig(num_workers=3, resources_per_worker={"CPU": 0.1})
    (job := threading.Thread(target=fit)).start()
    try:
        log = tmp_path / "log-0"
        wait_until(lambda: log.exists() and f"probe: {fault} at step 2" in log.read_text())
        assert job.is_alive() and verdict(probe.open(tmp_path / "run")) == FAULTS[fault]
    finally:
        (tmp_path / "enough").touch()
        if fault == "hang":
            os.kill(probe.open(tmp_path / "run")._stored.ranks[1].manifest.process.pid, 9)
        job.join()
    states = {stored.manifest.ending.state for stored in probe.open(tmp_path / "run")._stored.ranks}
    assert fault == "hang" or states == {"returned"}


@pytest.mark.parametrize(("last_call", "kinds"), [("train", []), ("fail", ["crash"]), ("die", ["crash"])])
def test_an_actor_that_ray_ends_between_two_calls_has_not_crashed(cluster, tmp_path, last_call, kinds):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": PATHS | {"PROBE_OUTPUT": str(tmp_path / "run")}})
    class Learner:
        def __init__(self):
            self.model = seeded()
            self.optimizer = torch.optim.Adam(self.model.parameters())

        def train(self):
            loop(self.model, optimizer=self.optimizer)

        def fail(self):
            self.model(batch(0)[:, 1:])

        def die(self):
            os.kill(os.getpid(), 9)

    learner = Learner.remote()
    ray.get(learner.train.remote())
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(getattr(learner, last_call).remote())
    ray.kill(learner)
    wait_until(lambda: not probe.open(tmp_path / "run")._stored.ranks[0].is_running)
    run = probe.open(tmp_path / "run")
    assert [finding.kind for finding in run.findings] == kinds
    assert column(run, "SELECT count(*) FROM steps WHERE ended_by = 'update'") == [6 if last_call == "train" else 3]


@pytest.mark.parametrize(("last_call", "kinds"), [("train", []), ("die", ["crash"])])
def test_the_same_with_async_methods(cluster, tmp_path, last_call, kinds):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": PATHS | {"PROBE_OUTPUT": str(tmp_path / "run")}})
    class Learner:
        async def train(self):
            loop()
            return "trained"

        async def die(self):
            os.kill(os.getpid(), 9)

    learner = Learner.remote()
    assert ray.get(learner.train.remote()) == "trained"
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(getattr(learner, last_call).remote())
    ray.kill(learner)
    wait_until(lambda: not probe.open(tmp_path / "run")._stored.ranks[0].is_running)
    assert [finding.kind for finding in probe.open(tmp_path / "run").findings] == kinds


def test_a_nan_from_a_reward_function_and_log_probabilities_from_an_actor_without_a_model(cluster, tmp_path):
    remote = ray.remote(num_cpus=0, runtime_env={"env_vars": PATHS | {"PROBE_OUTPUT": str(tmp_path / "run")}})

    @remote
    class Reward:
        def normalised(self, scores):
            probe.log_probs(trainer=[-1.0, -2.0], rollout=[-1.0, -2.0])
            with np.errstate(all="ignore"):
                return {"rewards": (scores - scores.mean()) / scores.std(), "mean of none": math.nan}

    @remote
    class Learner:
        def __init__(self):
            self.model = seeded()
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

        def train(self, scored):
            (self.model(batch(0)).sum(1) * torch.tensor(scored["rewards"])).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    reward, learner = Reward.remote(), Learner.remote()
    for step in range(4):
        ray.get(learner.train.remote(reward.normalised.remote(np.arange(6.0) * (step != 2))))
    overflow, told = probe.open(tmp_path / "run").findings
    assert overflow.headline.startswith("overflow at step 2: a NaN first appeared in the result of")
    origin = overflow.evidence["origin"]
    assert origin["where"].endswith("Reward.normalised") and origin["worker"]["actor"] == "Reward"
    assert origin["were_inputs_finite"] and told.headline == "log-probabilities agree within rounding in 8 tokens"


def test_each_ray_task_is_a_recording_of_its_own(cluster, tmp_path):
    @ray.remote(num_cpus=1, runtime_env={"env_vars": PATHS | {"PROBE_OUTPUT": str(tmp_path / "run")}})
    def trial(bad_step):
        loop(data=lambda step: batch(step) / (step != bad_step))

    for bad_step in (1, 2):
        ray.get(trial.remote(bad_step))
    assert [verdict(probe.open(tmp_path / "run", attempt=attempt))[1] for attempt in (0, 1)] == [1, 2]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_spawned_ranks_are_recorded_and_their_parent_is_not(tmp_path, method):
    source = f"""
    import os, torch, torch.distributed as dist
    from jobs import loop, seeded

    torch.optim.SGD(seeded().parameters()) if __name__ == "__main__" else None

    def train(rank):
        dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", None, 2, rank)
        loop(torch.nn.parallel.DistributedDataParallel(seeded()), before=lambda step: 1 / ((step, rank) != (2, 1)))

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, nprocs=2, start_method={method!r})
    """
    assert python(tmp_path, source).returncode == 1
    run = probe.open(tmp_path / "run")
    assert verdict(run) == ("crash", 2, [1]) and "ZeroDivisionError" in str(run) and run._stored.attempts == [0]


def test_a_process_that_never_trains_leaves_nothing(tmp_path):
    source = """
    import sys, torch
    from jobs import batch, seeded

    model = seeded()
    model(batch(0))
    assert "probe.storage" not in sys.modules
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(40):
        model(batch(step))
    """
    done = python(tmp_path, source, RANK="1", WORLD_SIZE="2")
    assert (done.returncode, done.stderr) == (0, "") and not (tmp_path / "run").exists()


def test_without_the_variable_nothing_is_imported(tmp_path):
    source = "import sys; assert not {'probe', 'wrapt'} & set(sys.modules)"
    assert python(tmp_path, source, PROBE_OUTPUT="").returncode == 0


def test_a_loop_without_an_optimizer_is_recorded(tmp_path):
    source = """
    import torch
    from jobs import batch, seeded

    model = seeded()
    for step in range(6):
        model(batch(step) / (step != 3)).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        model.zero_grad()
    """
    assert "probe: overflow at step" in python(tmp_path, source).stderr


def test_the_file_of_options_can_stop_a_job_and_a_bad_one_does_not(tmp_path):
    source = "from jobs import *; loop(data=lambda step: batch(step) / (step != 2)); print('trained')"
    (tmp_path / "good.toml").write_text('level = "op"\non_error = "stop"')
    done = python(tmp_path, source, PROBE_CONFIG="good.toml")
    assert done.returncode == 1 and "the job is stopped: overflow at step 2" in done.stderr
    assert probe.open(tmp_path / "run")._stored.ranks[0].manifest.config["level"] == "op"
    (tmp_path / "bad.toml").write_text('levle = "op"')
    done = python(tmp_path, source, PROBE_CONFIG="bad.toml")
    assert (done.returncode, done.stdout) == (0, "trained\n") and "Did you mean 'level'?" in done.stderr


def test_a_scripts_own_attach_wins(tmp_path):
    source = """
    import probe, torch
    from jobs import loop, seeded

    model = seeded()
    optimizer = torch.optim.Adam(model.parameters())
    with probe.attach("own"):
        loop(model, optimizer=optimizer)
    """
    assert python(tmp_path, source).stderr == "" and not (tmp_path / "run").exists()
    assert column(probe.open(tmp_path / "own"), "SELECT count(*) FROM steps WHERE ended_by = 'update'") == [3]


def test_a_child_that_trains_on_its_own_does_not_hide_the_job(tmp_path):
    source = """
    import subprocess, sys
    from jobs import batch, loop

    loop(data=lambda step: batch(step) / (step != 1))
    subprocess.run([sys.executable, "-c", "import jobs; jobs.loop()"], cwd="/", check=True)
    """
    assert python(tmp_path, source).returncode == 0
    run = probe.open(tmp_path / "run")
    assert verdict(run) == ("overflow", 1, [0]) and list(run._stored.worlds) == ["default", "default-2"]
