"""Runs the healthy programs and the reported bugs in `silent/`, and counts the warnings."""

import argparse
import functools
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
# The fork server finds modules only through this variable.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

from forked import run_ranks
from silent_jobs import alarms

import probe

PROGRAMS = Path(__file__).with_name("silent")


def train(path, faulty):
    # As under torchrun. A forked rank would otherwise pass its own start method on to loader workers.
    multiprocessing.set_start_method("fork", force=True)
    runpy.run_path(str(path))["train"](faulty)


def alarms_of(path, faulty, level):
    num_ranks = int(re.search(r"^NUM_RANKS = (\d+)", path.read_text(), re.MULTILINE)[1])
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(functools.partial(train, path, faulty), num_ranks, f"{folder}/run", level=level)
        return alarms(probe.open(f"{folder}/run"))


def count_warned(paths, faulty, level):
    """Prints each warning, since only a reader can tell whether it names the bug."""
    num_warned = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(functools.partial(alarms_of, faulty=faulty, level=level), paths)
        for path, findings in zip(paths, results, strict=True):
            num_warned += bool(findings)
            for finding in findings:
                print(f"  {path.stem}: {finding.kind}: {finding.headline}", flush=True)
    return num_warned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", default="auto")
    level = parser.parse_args().level
    for label, folder, faulty in (
        ("healthy programs", "healthy", False),
        ("reported bugs", "reported", True),
        ("fixed twins", "reported", False),
    ):
        paths = sorted((PROGRAMS / folder).glob("*.py"))
        print(f"{count_warned(paths, faulty, level)} of {len(paths)} {label} have a warning", flush=True)


if __name__ == "__main__":
    main()
