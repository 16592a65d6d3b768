"""Many ranks, replayed: live through aggregators and the coordinator, and stored, through `probe check`."""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
import streams

from probe.analysis.aggregation.host_buffer import HostBuffer
from probe.analysis.finding import has_error
from probe.orchestrator.aggregator_client import AggregatorClient
from probe.orchestrator.aggregator_group import AggregatorGroup
from probe.orchestrator.cluster import embedded
from probe.orchestrator.coordinator import Coordinator
from probe.orchestrator.launcher import POLL_INTERVAL_S
from probe.orchestrator.waker import Waker

RANKS_PER_HOST = 8
# The first steps are judged from all ranks' rows.
NUM_FIRST_STEPS = 5
# Mode, ranks, steps, level and fault.
RUNS = (
    "live,1024,50,auto,overflow",
    "live,1024,50,auto,divergence",
    "coordinator,16384,30,auto,overflow",
    "unreduced,1024,30,auto,overflow",
    "stored,1024,50,module,overflow",
)
OPTIONS = {"num_cpus": 0, "enable_task_events": False}


def pid(actor):
    return os.getpid()


def create(actor_class, *args):
    return ray.remote(actor_class).options(**OPTIONS).remote(*args)


def process_of(actor):
    return psutil.Process(ray.get(actor.__ray_call__.remote(pid)))


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def peak_mb(process_id):
    try:
        return int(Path(f"/proc/{process_id}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000
    except (OSError, IndexError):
        return 0


def hosts_of(num_ranks, per_host=RANKS_PER_HOST):
    return [list(range(first, min(first + per_host, num_ranks))) for first in range(0, num_ranks, per_host)]


def poll(coordinator, is_done):
    """As the launcher does."""
    while not is_done(status := ray.get(coordinator.status.remote())):
        time.sleep(POLL_INTERVAL_S)
    return status


def poll_until(coordinator, due_s):
    status = poll(coordinator, lambda _: time.perf_counter() > due_s - POLL_INTERVAL_S)
    time.sleep(max(0, due_s - time.perf_counter()))
    return status


def check_verdict(finding, num_ranks, num_steps):
    assert (finding.step, finding.ranks) == (num_steps - 2, [streams.culprit(num_ranks)]), finding


def live(run, num_ranks, num_steps, ranks_per_host):
    """One step a second. This process plays the ranks, and its own time is not counted."""
    replay = streams.Replay(run, num_ranks)
    pieces = [replay.next_step() for _ in range(num_steps - 1)]
    coordinator = create(Coordinator)
    own_process = process_of(coordinator)
    by_host = hosts_of(num_ranks, ranks_per_host)
    group = AggregatorGroup(coordinator, [({}, ranks) for ranks in by_host], {})
    actors = (group.waker, *group.handles)
    processes = list(map(psutil.Process, ray.get([actor.__ray_call__.remote(pid) for actor in actors])))
    clients = [
        AggregatorClient(handle, rank, num_ranks, 0)
        for handle, ranks in zip(group.handles, by_host, strict=True)
        for rank in ranks
    ]
    while sum(client.is_ready(wait=False) for client in clients) < num_ranks:
        time.sleep(POLL_INTERVAL_S)

    def send(step):
        for client, own in zip(clients, pieces[step], strict=True):
            assert client.is_ready(wait=True) and not client.has_failed
            client.send_pieces(own)

    started_s = time.perf_counter()
    for step in range(NUM_FIRST_STEPS):
        send(step)
    poll(coordinator, lambda status: status.judged_step == NUM_FIRST_STEPS)
    first_s = time.perf_counter() - started_s
    started_s, before = time.perf_counter(), (cpu_s([own_process]), cpu_s(processes))
    for count, step in enumerate(range(NUM_FIRST_STEPS, num_steps - 2), 1):
        send(step)
        status = poll_until(coordinator, started_s + count)
        assert not status.findings, status.findings
    elapsed_s = time.perf_counter() - started_s
    cores = ((cpu_s([own_process]) - before[0]) / elapsed_s, (cpu_s(processes) - before[1]) / elapsed_s)
    send(num_steps - 2)
    sent_s = time.perf_counter()
    status = poll(coordinator, lambda status: has_error(status.findings))
    metrics = {
        "steps a second": count / elapsed_s,
        "cores in all": sum(cores),
        "of the coordinator": cores[0],
        "verdict, s": time.perf_counter() - sent_s,
        f"first {NUM_FIRST_STEPS} steps, s": first_s,
        "coordinator's peak MB": peak_mb(own_process.pid),
        "an aggregator's MB": processes[-1].memory_full_info().uss / 1e6,
    }
    check_verdict(status.findings[0], num_ranks, num_steps)
    group.shutdown()
    ray.kill(coordinator)
    return metrics


class AllHosts:
    """Stands for more aggregators than one machine can run."""

    def __init__(self, run, num_ranks):
        self._replay = streams.Replay(run, num_ranks)
        self._buffers = [HostBuffer() for _ in hosts_of(num_ranks)]

    def next_reports(self):
        for rank, pieces in enumerate(self._replay.next_step()):
            for piece in pieces:
                self._buffers[rank // RANKS_PER_HOST].add(piece)
        return [pickle.dumps(buffer.report()) for buffer in self._buffers]

    def bodies(self, keys):
        return pickle.dumps(self._buffers[keys[0][0] // RANKS_PER_HOST].bodies(keys))

    def records(self, key):
        return self._buffers[key[0] // RANKS_PER_HOST].records(key)


def coordinator_alone(run, num_ranks, num_steps, min_ranks_for_cohorts=None):
    """One call for each host and step, at one step a second or as fast as this process can make them."""
    coordinator = create(Coordinator, None, (), False, min_ranks_for_cohorts)
    process = process_of(coordinator)
    all_hosts = create(AllHosts, run, num_ranks)
    waker = create(Waker)
    ray.get(coordinator.use_aggregators.remote([(all_hosts, ranks) for ranks in hosts_of(num_ranks)], waker))
    reports = [ray.get(all_hosts.next_reports.remote()) for _ in range(num_steps - 1)]

    def play(steps):
        """The coordinator's CPU time, and its status after the last."""
        before_s, started_s = cpu_s([process]), time.perf_counter()
        for count, step in enumerate(steps, 1):
            ray.get([coordinator.take_report.remote(report) for report in reports[step]])
            status = poll_until(coordinator, started_s + count)
        return cpu_s([process]) - before_s, status

    first_s, _ = play(range(NUM_FIRST_STEPS))
    healthy = range(NUM_FIRST_STEPS, num_steps - 2)
    healthy_s, status = play(healthy)
    assert not status.findings, status.findings
    verdict_s, status = play([num_steps - 2])
    check_verdict(status.findings[0], num_ranks, num_steps)
    return {
        "s a healthy step": healthy_s / len(healthy),
        f"first {NUM_FIRST_STEPS} steps, s": first_s,
        "verdict, s": verdict_s,
        "peak MB": peak_mb(process.pid),
    }


def stored(run, num_ranks, num_steps):
    """Memory is that of the command and its workers together."""
    with tempfile.TemporaryDirectory() as folder:
        streams.store_as(run, num_ranks, Path(folder))
        command = [sys.executable, "-m", "probe", "check", folder, "--json"]
        started_s = time.perf_counter()
        check = psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"})
        peaks_mb = {}
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(check.communicate)
            while not output.done():
                for process_id in (check.pid, *children_of(check.pid)):
                    peaks_mb[process_id] = max(peaks_mb.get(process_id, 0), peak_mb(process_id))
                time.sleep(0.2)
        seconds, finding = time.perf_counter() - started_s, json.loads(output.result()[0])["findings"][0]
    assert (finding["step"], finding["ranks"]) == (num_steps - 2, [streams.culprit(num_ranks)]), finding
    per_rank = sum(segment.batch["records"].num_rows for segment in run.ranks[0].segments if "records" in segment.batch)
    return {"million records": per_rank * num_ranks / 1e6, "s": seconds, "peak MB": sum(peaks_mb.values())}


def children_of(process_id):
    try:
        return [child.pid for child in psutil.Process(process_id).children()]
    except psutil.NoSuchProcess:
        return []


def measure(mode, run, num_ranks, num_steps, ranks_per_host):
    """`unreduced` is the coordinator alone for a job in which no two ranks hold the same weights."""
    if mode == "stored":
        return stored(run, num_ranks, num_steps)
    with embedded():
        if mode == "live":
            return live(run, num_ranks, num_steps, ranks_per_host)
        return coordinator_alone(run, num_ranks, num_steps, num_ranks + 1 if mode == "unreduced" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS, help=f"such as {RUNS[0]}")
    parser.add_argument("--recordings", type=Path, help="a folder that keeps the recorded jobs for the next time")
    parser.add_argument("--ranks-per-host", type=int, default=RANKS_PER_HOST, help="in the mode live")
    options = parser.parse_args()
    # The actors find this folder's modules only through this variable.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    with tempfile.TemporaryDirectory() as scratch:
        for spec in options.runs:
            mode, num_ranks, num_steps, level, fault = spec.split(",")
            folder = Path(options.recordings or scratch, f"{level}-{fault}-{num_steps}")
            arguments = (streams.record(folder, int(num_steps), fault, level), int(num_ranks), int(num_steps))
            metrics = measure(mode, *arguments, options.ranks_per_host)
            shown = (
                f"{name}: {value:.3g}" if value < 100 else f"{name}: {value:.0f}" for name, value in metrics.items()
            )
            print(f"{spec}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
