"""The detection floor of a comparison: the smallest planted error that is placed, and the false alarms beside it.

With --tool msprobe, run it in msprobe's environment. Its hooks run before a planted one, so it is credited with a fault
if it marks any row of the enclosing MLP. A mark is an error, or with --tool msprobe-warnings a warning too.
"""

import argparse
import bisect
import contextlib
import csv
import functools
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import contenders
import reference_jobs
import torch
import transformers
from reference_jobs import DTYPES, SHAPES, Fault

SIZES = [round(digit * 10.0**power, 8) for power in range(-5, 0) for digit in (1, 2, 5)] + [1.0, 2.0]
FAULT_SEED = 1


class Probe:
    def record(self, folder, job):
        import probe

        job(lambda model: probe.attach(folder))

    def judge(self, folder, reference, fault):
        """Whether it reports an error: at the fault, if there is one."""
        import probe

        comparison = probe.compare(folder, reference)
        if fault is None and not comparison.ok:
            print(comparison.findings[0], flush=True)
        return not comparison.ok and (fault is None or comparison.findings[0].where.endswith(fault.module))


class Msprobe:
    """It leaves hooks and state behind, so each use gets a process of its own."""

    def __init__(self, marks):
        import msprobe.msprobe
        import msprobe.pytorch

        self._main, self._marks = msprobe.msprobe.main, marks

    def record(self, folder, job):
        @contextlib.contextmanager
        def dumping(model):
            with contenders.with_msprobe("L0", "statistics")(model, str(folder)) as each_step, each_step():
                yield

        folder.mkdir()
        in_child(functools.partial(job, dumping))

    def judge(self, folder, reference, fault):
        def compare():
            own, other = (str(next(each.glob("step0/*/dump.json"))) for each in (folder, reference))
            sys.argv = ["msprobe", "compare", "-tp", own, "-gp", other, "-o", str(folder / "result")]
            self._main()

        in_child(compare)
        csv.field_size_limit(1 << 30)
        with next(folder.glob("result/*.csv")).open() as file:
            rows = list(csv.DictReader(file))
        inside = "" if fault is None else f".{fault.module.rpartition('.')[0]}."
        return any(row["Result"] in self._marks and inside in row["NPU Name"] for row in rows)


def in_child(function):
    def quietly():
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        function()

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    assert process.exitcode == 0


class Bench:
    def __init__(self, tool, model, scratch):
        self._tool, self._model, self._scratch = tool, model, Path(scratch)

    def reports(self, seed, dtype, fault=None):
        reference, folder = self._scratch / f"{self._model}-{seed}", self._scratch / "twin"
        if not reference.exists():
            self._tool.record(reference, functools.partial(reference_jobs.step, self._model, seed, None, None))
        shutil.rmtree(folder, ignore_errors=True)
        self._tool.record(folder, functools.partial(reference_jobs.step, self._model, seed, dtype, fault))
        return self._tool.judge(folder, reference, fault)

    def floor(self, dtype, shape, sites):
        """The smallest of `SIZES` that is found at every site. Larger errors are taken to be found too."""

        def is_found(site, size):
            return self.reports(FAULT_SEED, dtype, Fault(site, shape, size))

        index = 0
        for site in sites[::-1]:
            if index < len(SIZES) and not (index and is_found(site, SIZES[index])):
                index = bisect.bisect_left(SIZES, True, index + bool(index), key=functools.partial(is_found, site))
        return f"{100 * SIZES[index]:g}%" if index < len(SIZES) else "none"


TOOLS = {
    "probe": Probe,
    "msprobe": lambda: Msprobe(["error"]),
    "msprobe-warnings": lambda: Msprobe(["error", "warning"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", choices=TOOLS, default="probe")
    parser.add_argument("--models", nargs="+", default=[*reference_jobs.LLAMAS, *reference_jobs.PRETRAINED])
    parser.add_argument("--pairs", type=int, default=50, help="healthy pairs for each model")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shapes", nargs="*", default=SHAPES, choices=SHAPES)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    print(f"| {options.tool} | dtype | false alarms | {' | '.join(options.shapes)} |")
    with tempfile.TemporaryDirectory() as scratch:
        for model in options.models:
            bench, sites = (
                Bench(TOOLS[options.tool](), model, scratch),
                reference_jobs.sites(model),
            )
            seeds = range(options.first_seed, options.first_seed + math.ceil(options.pairs / len(DTYPES)))
            for dtype in DTYPES:
                num_alarms = sum(bench.reports(seed, dtype) for seed in seeds)
                is_blind = num_alarms == len(seeds) > 0  # what fails every pair finds nothing
                floors = " | ".join("-" if is_blind else bench.floor(dtype, shape, sites) for shape in options.shapes)
                print(f"| {model} | {dtype} | {num_alarms} of {len(seeds)} | {floors} |", flush=True)


if __name__ == "__main__":
    main()
