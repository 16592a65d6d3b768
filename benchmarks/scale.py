"""Many ranks, replayed: live through Ray and the coordinator, and stored, through `probe check`."""

import argparse
import itertools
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
import pyarrow as pa
import pyarrow.compute as pc
import ray
import streams

from probe.analysis.ingest import rank_updates
from probe.orchestrator.cluster import embedded
from probe.orchestrator.coordinator import Coordinator
from probe.orchestrator.coordinator_client import CoordinatorClient
from probe.storage.manifest import Ending


class Measured(Coordinator):
    def pid(self):
        return os.getpid()


def updates_by_step(rank, num_ranks):
    """One update a step, as a rank with steps of a quarter second or more sends them. Ranks pack their own."""
    batches = [streams.widened(segment.batch, num_ranks) for segment in rank.segments]
    names = {table for batch in batches for table in batch}
    whole = {table: pa.concat_tables(batch[table] for batch in batches if table in batch) for table in names}
    for step in whole["steps"]["step"].to_pylist():
        batch = {table: rows.filter(pc.equal(rows["step"], step)) for table, rows in whole.items()}
        batch = {table: rows.unify_dictionaries() for table, rows in batch.items() if rows.num_rows}
        yield pickle.dumps(rank_updates.pack(batch))


def live(run, num_ranks, num_steps):
    coordinator = ray.remote(Measured).options(num_cpus=0).remote()
    process = psutil.Process(ray.get(coordinator.pid.remote()))
    sources = [list(updates_by_step(rank, num_ranks)) for rank in run.ranks]
    running = run.ranks[0].manifest.model_copy(update={"world_size": num_ranks, "ending": Ending()})
    clients, marks = [CoordinatorClient(coordinator, rank, num_ranks) for rank in range(num_ranks)], []
    for step in range(num_steps - 1):
        for rank, client in enumerate(clients):
            assert client.is_ready(wait=True) and not client.has_failed
            client.send_update(sources[streams.source_of(rank, num_ranks)][step], None if step else running)
        sent_s = time.perf_counter()
        status = ray.get(coordinator.status.remote())
        memory = process.memory_info()
        marks.append((sum(process.cpu_times()[:2]), status.num_records, (memory.rss - memory.shared) / 1e6))
        assert bool(status.findings) == (step == num_steps - 2), status.findings
    verdict_s, (finding,) = time.perf_counter() - sent_s, status.findings
    assert (finding.step, finding.ranks) == (num_steps - 2, [streams.culprit(num_ranks)]), finding
    ray.kill(coordinator)
    early, late = marks[min(10, num_steps // 3)], marks[-2]
    return {
        "million records a second": (late[1] - early[1]) / (late[0] - early[0]) / 1e6,
        "first step, s": marks[0][0],
        "verdict, s": verdict_s,
        "MB early": early[2],
        "MB late": late[2],
        "MB at the verdict": marks[-1][2],
    }


def stored(run, num_ranks, num_steps):
    with tempfile.TemporaryDirectory() as folder:
        streams.store_as(run, num_ranks, Path(folder))
        started_s = time.perf_counter()
        check = subprocess.Popen([sys.executable, "-m", "probe", "check", folder, "--json"], stdout=subprocess.PIPE)
        peak_kb = 0
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(check.communicate)
            while not output.done():
                peak_kb = max(peak_kb, high_water_kb(check.pid))
                time.sleep(0.05)
        seconds, (finding,) = time.perf_counter() - started_s, json.loads(output.result()[0])["findings"]
    assert (finding["step"], finding["ranks"]) == (num_steps - 2, [streams.culprit(num_ranks)]), finding
    per_rank = sum(segment.batch["records"].num_rows for segment in run.ranks[0].segments if "records" in segment.batch)
    return {"million records": per_rank * num_ranks / 1e6, "s": seconds, "peak MB": peak_kb / 1000}


def high_water_kb(pid):
    try:
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["10x50", "10x500", "102x50", "1024x50"], help="ranks x steps")
    parser.add_argument("--faults", nargs="+", default=streams.FAULTS, choices=streams.FAULTS)
    parser.add_argument("--modes", nargs="+", default=["live", "stored"], choices=["live", "stored"])
    parser.add_argument("--recordings", type=Path, help="a folder that keeps the recorded jobs for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, embedded():
        for size, fault, mode in itertools.product(options.sizes, options.faults, options.modes):
            num_ranks, num_steps = map(int, size.split("x"))
            run = streams.record(Path(options.recordings or scratch, f"{fault}-{num_steps}"), num_steps, fault)
            metrics = (live if mode == "live" else stored)(run, num_ranks, num_steps)
            shown = ", ".join(
                f"{name}: {value:.3g}" if value < 100 else f"{name}: {value:.0f}" for name, value in metrics.items()
            )
            print(f"{num_ranks} ranks, {num_steps} steps, {fault}, {mode}: {shown}", flush=True)


if __name__ == "__main__":
    main()
