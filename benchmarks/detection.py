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
    """Records a job with probe, and judges it with `probe.compare`."""

    def record(self, folder, job):
        import probe

        job(lambda model: probe.attach(folder))

    def judge(self, folder, reference, fault):
        """Whether it reports an error: at the fault, if there is one."""
        import probe

        comparison = probe.compare(folder, reference)
        if comparison.ok:
            return False
        if fault is None:
            print(comparison.findings[0], flush=True)
            return True
        return comparison.findings[0].where.endswith(fault.module)


class Msprobe:
    """The same with msprobe. It leaves hooks and state behind, so each use gets a process of its own."""

    def __init__(self, marks):
        import msprobe.msprobe
        import msprobe.pytorch

        self._main = msprobe.msprobe.main
        self._marks = marks

    def record(self, folder, job):
        @contextlib.contextmanager
        def dumping(model):
            with contenders.with_msprobe("L0", "statistics")(model, str(folder)) as step_context, step_context():
                yield

        folder.mkdir()
        in_child(functools.partial(job, dumping))

    def judge(self, folder, reference, fault):
        def compare():
            run_dump = str(next(folder.glob("step0/*/dump.json")))
            reference_dump = str(next(reference.glob("step0/*/dump.json")))
            sys.argv = ["msprobe", "compare", "-tp", run_dump, "-gp", reference_dump, "-o", str(folder / "result")]
            self._main()

        in_child(compare)
        csv.field_size_limit(1 << 30)
        with next(folder.glob("result/*.csv")).open() as file:
            rows = list(csv.DictReader(file))
        marked = [row["NPU Name"] for row in rows if row["Result"] in self._marks]
        if fault is None:
            return bool(marked)
        enclosing_module = fault.module.rpartition(".")[0]
        return any(f".{enclosing_module}." in name for name in marked)


def in_child(function):
    """Run it in a forked process, with its output discarded."""

    def quietly():
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        function()

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    assert process.exitcode == 0


class Bench:
    """Measures one tool on one model."""

    def __init__(self, tool, model, scratch):
        self._tool = tool
        self._model = model
        self._scratch = Path(scratch)

    def reports(self, seed, dtype, fault=None):
        """Whether the tool reports the fault, or without one raises a false alarm."""
        reference = self._scratch / f"{self._model}-{seed}"
        folder = self._scratch / "run"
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
            if index > 0:
                # The floor of the sites so far often holds here too, which saves the search.
                if is_found(site, SIZES[index]):
                    continue
                index += 1
            index = bisect.bisect_left(SIZES, True, index, key=functools.partial(is_found, site))
            if index == len(SIZES):
                return "none"
        return f"{100 * SIZES[index]:g}%"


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
            bench = Bench(TOOLS[options.tool](), model, scratch)
            sites = reference_jobs.sites(model)
            seeds = range(options.first_seed, options.first_seed + math.ceil(options.pairs / len(DTYPES)))
            for dtype in DTYPES:
                num_alarms = sum(bench.reports(seed, dtype) for seed in seeds)
                if seeds and num_alarms == len(seeds):  # what fails every pair finds nothing
                    floors = ["-"] * len(options.shapes)
                else:
                    floors = [bench.floor(dtype, shape, sites) for shape in options.shapes]
                print(f"| {model} | {dtype} | {num_alarms} of {len(seeds)} | {' | '.join(floors)} |", flush=True)


if __name__ == "__main__":
    main()
