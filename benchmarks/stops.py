"""Plants hangs, kills and slow ranks in jobs on the double of NCCL and HCCL, and scores the verdicts."""

import argparse
import itertools
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
# The fork server finds modules only through this variable.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

import real_gpu
import stop_injection

MAX_DELAY_S = 10


def judge(plan):
    with tempfile.TemporaryDirectory() as folder:
        wrong, delay_s, run = stop_injection.judge(plan, folder)
        if wrong:
            print(f"{wrong}: {plan}\n{run}\n", flush=True)
    return plan, wrong, delay_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--healthy", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2, help="at a time; their ranks mostly sleep")
    parser.add_argument("--gpu", action="store_true", help="with NCCL, in place of the double")
    options = parser.parse_args()
    faults = [*itertools.islice(itertools.cycle(stop_injection.FAULTS), options.faults), *[None] * options.healthy]
    plans = map(stop_injection.make_plan, itertools.count(options.first_seed), faults)
    if options.gpu:
        plans = [replace(plan, manner=real_gpu.MANNER) for plan in plans]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(judge, plans))
    num_right = 0
    for kind in ("hang", "crash", "straggler"):
        rights = [
            not wrong for plan, wrong, _ in results if plan.fault and stop_injection.FAULTS[plan.fault].kind == kind
        ]
        num_right += sum(rights)
        print(f"{kind}: {sum(rights)} of {len(rights)} right")
    delays_s = sorted(delay_s for *_, delay_s in results if delay_s is not None) or [0]
    print(f"a deadlock's verdict took {delays_s[len(delays_s) // 2]:.1f} s, and {delays_s[-1]:.1f} s at most")
    num_alarms = sum(bool(wrong) for plan, wrong, _ in results if not plan.fault)
    print(f"{num_alarms} false alarms in {options.healthy} healthy runs")
    return int(num_right < 0.95 * options.faults or num_alarms > 0 or delays_s[-1] > MAX_DELAY_S)


if __name__ == "__main__":
    sys.exit(main())
