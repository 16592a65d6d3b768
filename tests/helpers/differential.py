"""Runs random programs bare and at each level, each time in a new process, and tells where they differ.

python tests/helpers/differential.py [--first SEED] [--programs COUNT] [SEED ...]
"""

import argparse
import functools
import itertools
import json
import operator
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import random_programs
from forked import run_ranks
from recording import events_of

import probe

LEVELS = ("step", "module", "op")


def harm(program, levels=LEVELS):
    """How the program is harmed, or a hook fails, at the first such level."""
    job = functools.partial(random_programs.run, program)
    bare = run_ranks(job, program.num_ranks)
    for level in levels:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "run")
            try:
                probed = run_ranks(job, program.num_ranks, output, level=level)
                problem = _first_difference(bare, probed) or _first_failure(probe.open(output))
            except Exception as error:
                problem = repr(error)
        if problem:
            return f"level {level}: {problem}"
    return None


def _first_difference(bare, probed):
    for bare_notes, probed_notes in zip(bare, probed, strict=True):
        for expected, actual in itertools.zip_longest(bare_notes, probed_notes):
            if expected != actual:
                expected, actual = repr(expected), repr(actual)
                start = max(0, len(list(itertools.takewhile(bool, map(operator.eq, expected, actual)))) - 100)
                return f"{expected[:20]}: bare {expected[start:][:300]}, probed {actual[start:][:300]}"
    return None


def _first_failure(run):
    for event in events_of(run):
        if traceback := json.loads(event["data"]).get("traceback"):
            return traceback
    for finding in run.findings:
        if finding.kind == "check_failed" or "damaged" in finding.message:
            return finding.message
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int, default=1000)
    options = parser.parse_args()
    programs = list(
        map(random_programs.generate, options.seeds or range(options.first, options.first + options.programs))
    )
    num_harmed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for program, found in zip(programs, pool.map(harm, programs), strict=True):
            if found:
                num_harmed += 1
                print(program, found, sep="\n  ", flush=True)
    print(f"{len(programs) - num_harmed} of {len(programs)} programs are the same at every level")
    return int(num_harmed > 0)


if __name__ == "__main__":
    sys.exit(main())
