"""A rank, the coordinator or the driver is killed, or stalls."""

import ctypes
import os
import signal
import time

import killing
import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import loop, rank, rows, verdict

import probe


def test_a_killed_driver_leaves_no_process_and_a_readable_run(tmp_path):
    run = killing.kill_in_launch(tmp_path, "driver", 0.7)
    killing.assert_no_step_is_lost(run, tmp_path)
    assert run.ok and "the launching process was killed" in str(run)


def test_a_killed_rank_under_attach(tmp_path):
    run = killing.kill_attached_rank(tmp_path, 1, 0.7)
    killing.assert_no_step_is_lost(run, tmp_path)
    assert verdict(run)[::2] == ("crash", [1])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_training_goes_on_without_the_coordinator(cluster, tmp_path, how):
    def act():
        killing.actor_below(psutil.Process(), "Coordinator").send_signal(how)
        process = killing.rank_process(tmp_path, 0)
        for count in (300, 900):
            killing.wait_for_steps(tmp_path, count)
            sizes.append(process.memory_info().rss)
        (tmp_path / "enough").touch()

    sizes = []
    with killing.meanwhile(tmp_path, act):
        run = probe.ray.launch(killing.train, killing.NUM_RANKS, args=(tmp_path,), output=tmp_path / "run")
    killing.assert_no_step_is_lost(run, tmp_path)
    assert run.findings == [] and not list(run.path.glob("journal/**/*.journal"))
    assert sizes[1] - sizes[0] < 30e6


@pytest.mark.parametrize("fate", ["segfault", "SIGKILL", "SIGTERM"])
def test_a_rank_that_dies_inside_a_collective(cluster, tmp_path, fate):
    def train():
        loop()
        if rank() == 1:
            dist.all_reduce(torch.ones(3), async_op=True)
            ctypes.string_at(0) if fate == "segfault" else os.kill(os.getpid(), getattr(signal, fate))
            time.sleep(5)
        for _ in range(2):
            dist.all_reduce(torch.ones(3))

    with pytest.raises(probe.LaunchError, match="crash at step 3: rank 1 died") as error:
        probe.ray.launch(train, 3, output=tmp_path / "run")
    assert verdict(error.value.run) == ("crash", 3, [1])
    assert f"died ({'SIGSEGV' if fate == 'segfault' else fate})" in str(error.value)
    assert rows(error.value.run, "SELECT step, op, input_numels FROM collectives WHERE rank = 1") == [
        (3, "all_reduce", [3])
    ]
