"""Runs random programs bare and at each level, and tells where they differ.

python tests/helpers/differential.py [--first SEED] [--programs COUNT] [--gpu] [SEED ...]
"""

import argparse
import contextlib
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
import real_gpu
from forked import also_preload, run_ranks
from recording import events_of

import probe

LEVELS = ("step", "auto", "module", "op")


def harm(program, levels=LEVELS, run=random_programs.run, manner=None):
    """How the program is harmed, or a hook fails, at the first such level.

    Its runs share their processes, which takes half the time. Only if they differ does each get new ones.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
        job = functools.partial(_run_at_each, run, program, levels, folder)
        by_rank = run_ranks(job, program.num_ranks, manner=manner)
        bare, *probed = zip(*by_rank, strict=True)
        runs = [probe.open(Path(folder, level)) for level in levels]
        if probed == [bare] * len(levels) and not any(map(_first_failure, runs)):
            return None
    return _harm_in_new_processes(run, program, levels, manner)


def _run_at_each(run, program, levels, folder):
    """The notes of the bare run, and then those of each level. A first run differs, by what torch does only once."""
    with probe.attach(Path(folder, "first"), **_options(program, "auto")):
        run(program)
    notes = [run(program)]
    for level in levels:
        with probe.attach(Path(folder, level), **_options(program, level)):
            notes.append(run(program))
    return notes


def _options(program, level):
    options = {"level": level, "live": True, "replay": not program.would_notice_a_replay}
    # These programs are over before a watcher would start, unless an option needs one.
    return options | ({"on_finding": repr} if program.seed % 20 == 0 else {})


def _harm_in_new_processes(run, program, levels, manner):
    job = functools.partial(run, program)
    bare = run_ranks(job, program.num_ranks, manner=manner)
    for level in levels:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "run")
            try:
                probed = run_ranks(job, program.num_ranks, output, manner=manner, **_options(program, level))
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
    parser.add_argument("--gpu", action="store_const", const=real_gpu.MANNER, dest="manner")
    options = parser.parse_args()
    programs = list(
        map(random_programs.generate, options.seeds or range(options.first, options.first + options.programs))
    )
    # The fork server finds modules only through this variable.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    if options.manner is None:  # compiling starts CUDA, which does not survive a fork
        also_preload("warm_up")
    num_harmed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        harms = pool.map(functools.partial(harm, manner=options.manner), programs)
        for program, found in zip(programs, harms, strict=True):
            if program.seed % 50 == 49:
                print(f"up to seed {program.seed}: {num_harmed} harmed", flush=True)
            if found:
                num_harmed += 1
                print(program, found, sep="\n  ", flush=True)
    print(f"{len(programs) - num_harmed} of {len(programs)} programs are the same at every level")
    return int(num_harmed > 0)


if __name__ == "__main__":
    sys.exit(main())
