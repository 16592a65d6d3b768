"""A DDP job that notes each step it finishes, and the killing of one of its processes."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import psutil
from forked import run_ranks
from jobs import loop, rank, rows, seeded

import probe
from probe.storage import orders
from probe.storage.remote.stores import Folder

NUM_RANKS = 2
STEPS = """
SELECT rank, count(DISTINCT step), max(step), count(*) - count(DISTINCT seq)
FROM records WHERE role = 'updated' GROUP BY rank ORDER BY rank
"""
DRIVER = """
import sys, killing, probe
from probe.analysis.state import cohorts
from probe.checks import registry
if sys.argv[2] == "aggregator":
    cohorts.MIN_RANKS = killing.NUM_RANKS
    registry.judge_run = None  # the coordinator must have seen every row
assert probe.ray.launch(killing.train, killing.NUM_RANKS, args=sys.argv[1:2], output=sys.argv[1] + "/run").ok
"""


def train(folder):
    """Until a file tells it to stop. Segments are small, so that a kill often meets one being sealed."""
    import torch
    import torch.distributed as dist

    from probe.storage.journal import writer

    writer.SEGMENT_BYTES = 60_000
    model = torch.nn.parallel.DistributedDataParallel(seeded())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    Path(folder, f"pid-{rank()}").write_text(str(os.getpid()))
    with Path(folder, f"steps-{rank()}").open("wb", 0) as finished:
        is_over = torch.zeros(1)
        while not is_over:
            loop(model, 1, optimizer=optimizer)
            finished.write(b".")
            time.sleep(0.002)
            dist.all_reduce(is_over.fill_(Path(folder, "enough").exists()))


def finished_steps(folder):
    paths = [Path(folder, f"steps-{number}") for number in range(NUM_RANKS)]
    return [path.stat().st_size if path.exists() else 0 for path in paths]


def wait_for_steps(folder, count):
    deadline = time.monotonic() + 120
    while min(finished_steps(folder)) < count:
        assert time.monotonic() < deadline, ["no progress", *map(Path.read_text, Path(folder).glob("driver.log"))]
        time.sleep(0.01)


def rank_process(folder, number):
    return psutil.Process(int(Path(folder, f"pid-{number}").read_text()))


def actor_below(process, name):
    def has_name(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return f"ray::{name}" in " ".join(child.cmdline())

    deadline = time.monotonic() + 60
    while not (found := list(filter(has_name, process.children(recursive=True)))):
        assert time.monotonic() < deadline, f"no {name} has started"
        time.sleep(0.1)
    return max(found, key=psutil.Process.create_time)


def watcher_of(run):
    """It is no child of the job. It is known by the variable WATCHED_RUN, which the test sets in the job."""
    deadline = time.monotonic() + 60
    while True:
        for process in psutil.process_iter(["cmdline", "environ"]):
            is_watcher = "probe.live.watcher" in " ".join(process.info["cmdline"] or ())
            if is_watcher and (process.info["environ"] or {}).get("WATCHED_RUN") == str(run):
                return process
        assert time.monotonic() < deadline, "no watcher has started"
        time.sleep(0.1)


@contextlib.contextmanager
def meanwhile(folder, act):
    """`act` runs once the job is training."""
    thread = threading.Thread(target=lambda: (wait_for_steps(folder, 1), act()))
    thread.start()
    yield
    thread.join()


@contextlib.contextmanager
def once_there_is(path, act):
    def wait_and_act():
        deadline = time.monotonic() + 240
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        act()

    thread = threading.Thread(target=wait_and_act, daemon=True)
    thread.start()
    yield
    thread.join()


def kill_attached_rank(folder, number, delay_s):
    with meanwhile(folder, lambda: (time.sleep(delay_s), rank_process(folder, number).kill())):
        run_ranks(lambda: train(folder), NUM_RANKS, folder / "run", may_fail=True)
    return probe.open(folder / "run")


def kill_watcher(folder, delay_s):
    """The job goes on, and ends once a new watcher has judged more steps."""

    def job():
        os.environ["WATCHED_RUN"] = str(folder)
        train(folder)

    def act():
        try:
            watcher = watcher_of(folder)
            time.sleep(delay_s)
            watcher.kill()
            awaited, deadline = max(finished_steps(folder)) + 50, time.monotonic() + 60
            while not (last := orders.read(Folder(folder / "run"), 0, "default")) or last.judged_step < awaited:
                assert time.monotonic() < deadline, "no new watcher has taken over"
                time.sleep(0.1)
        finally:
            Path(folder, "enough").touch()

    with meanwhile(folder, act):
        run_ranks(job, NUM_RANKS, folder / "run", live=True)
    assert orders.read(Folder(folder / "run"), 0, "default").is_final
    return probe.open(folder / "run")


def kill_in_launch(folder, victim, delay_s):
    """Of a launch with a Ray of its own. `victim` is "driver", "coordinator", "aggregator" or a rank.

    No process may be left.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = str(Path(__file__).parent)
    with Path(folder, "driver.log").open("wb") as log:
        driver = psutil.Popen(
            [sys.executable, "-c", DRIVER, folder, str(victim)], env=environment, stderr=log, stdout=log
        )
    try:
        wait_for_steps(folder, 1)
        time.sleep(delay_s)
        # Ray's two agents take a minute or more to notice that they are alone.
        children = [child for child in driver.children(recursive=True) if not child.name().endswith("Agent")]
        if victim in ("coordinator", "aggregator"):
            actor_below(driver, victim.title()).kill()
            wait_for_steps(folder, max(finished_steps(folder)) + 50)
            Path(folder, "enough").touch()
        else:
            (driver if victim == "driver" else rank_process(folder, victim)).kill()
        code = driver.wait(120)
        assert code == 0 or victim not in ("coordinator", "aggregator"), Path(folder, "driver.log").read_text()
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            driver.kill()
    deadline = time.monotonic() + 60
    while left := [child for child in children if is_running(child)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)
    return probe.open(folder / "run")


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_no_step_is_lost(run, folder):
    found = rows(run, STEPS)
    assert len(found) == NUM_RANKS
    for (_, num_steps, last_step, num_doubled), num_finished in zip(found, finished_steps(folder), strict=True):
        assert num_finished <= num_steps == last_step + 1 and num_doubled == 0
