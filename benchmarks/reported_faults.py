"""Runs the cases in `tests/reported_faults` and their fixed twins, and scores the verdicts by each case's `EXPECT`."""

import argparse
import functools
import multiprocessing
import os
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "helpers"))
# The fork server finds modules only through this variable.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

from forked import run_ranks  # noqa: E402

import probe  # noqa: E402

# A rank in the wrong collective is either.
STUCK = {"hang", "collective_mismatch"}
# A silent error may be dated from the step at which its rule is sure.
NUM_STEPS_LATE = 10


def train(path, is_faulty):
    # As under torchrun. A forked rank would otherwise pass its own start method on to loader workers.
    multiprocessing.set_start_method("fork", force=True)
    runpy.run_path(str(path))["train"](is_faulty)


def is_alarm(finding):
    """Not a warning of delays, which a busy machine earns, nor of compiled code that was not recorded."""
    if finding.severity == "warning":
        return finding.kind not in ("hang", "straggler") and finding.where != "compiled"
    return finding.severity == "error"


def mistakes(finding, expected, file_name):
    """The names of what it has wrong. A silent error has no expected kind."""
    is_silent = expected["kind"] is None
    message = finding.message.replace(file_name, "")
    place = finding.where.replace(file_name, "")
    if expected["kind"] not in ("overflow", "divergence"):
        place += message
    last_step = expected.get("last_step", expected["step"] + NUM_STEPS_LATE * is_silent)
    is_right = {
        "kind": is_silent or finding.kind == expected["kind"] or {finding.kind, expected["kind"]} <= STUCK,
        "severity": is_silent or finding.severity in ("error", expected.get("severity")),
        "step": finding.step in range(expected["step"], last_step + 1),
        "ranks": sorted(finding.ranks) == expected["ranks"],
        "place": any(name in place for name in expected["where"]),
        "cause": any(word in message.lower() for word in expected.get("says", [""])),
    }
    return [name for name in is_right if not is_right[name]]


def problem_of(path, case, is_faulty, level):
    """None if the verdict is right."""
    with tempfile.TemporaryDirectory() as folder:
        job = functools.partial(train, path, is_faulty)
        run_ranks(job, case["NUM_RANKS"], f"{folder}/run", may_fail=is_faulty, timeout_s=25, level=level)
        first = next(filter(is_alarm, probe.open(f"{folder}/run").findings), None)
    if not is_faulty:
        return first and f"false alarm: {first.headline}"
    if first is None:
        return "nothing was found"
    wrong = mistakes(first, case["EXPECT"], path.name)
    return f"wrong {', '.join(wrong)}: {first.headline}" if wrong else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", default="auto")
    parser.add_argument("cases", nargs="*", type=Path, default=sorted(TESTS.glob("reported_faults/*/*.py")))
    options = parser.parse_args()
    num_run = Counter()
    num_right = Counter()
    for path in options.cases:
        case = runpy.run_path(str(path))
        for is_faulty in (True, False) if case["EXPECT"] else (False,):
            group = f"{path.parent.name} {'faults are diagnosed' if is_faulty else 'healthy runs are clean'}"
            problem = problem_of(path, case, is_faulty, options.level)
            if problem:
                print(f"{path.stem}: {problem}", flush=True)
            num_run[group] += 1
            num_right[group] += not problem
    for group in sorted(num_run):
        print(f"{num_right[group]} of {num_run[group]} {group}")
    return int(num_right != num_run)


if __name__ == "__main__":
    sys.exit(main())
