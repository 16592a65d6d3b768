"""Plants faults at random in DDP, FSDP2, tensor-parallel and pipeline jobs, and scores the verdicts."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))


def main():
    import fault_injection

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="half of them are healthy")
    parser.add_argument("--first-seed", type=int, default=2000)
    options = parser.parse_args()
    counts = Counter()
    for seed in range(options.first_seed, options.first_seed + options.runs):
        plan = fault_injection.make_plan(seed)
        with tempfile.TemporaryDirectory() as folder:
            wrong, run = fault_injection.judge(plan, folder)
            is_warned = not plan.fault and any(finding.severity == "warning" for finding in run.findings)
            if wrong or is_warned:
                print(f"{wrong or 'warning'}: {plan}\n{run}\n", flush=True)
        kind = "faulty" if plan.fault else "healthy"
        counts.update({kind: 1, f"{kind}, wrong": bool(wrong), "warned": is_warned})
    print(f"{counts['faulty'] - counts['faulty, wrong']} of {counts['faulty']} faults placed correctly")
    print(
        f"{counts['healthy, wrong']} false alarms and {counts['warned']} warnings in {counts['healthy']} healthy runs"
    )
    return int(counts["faulty, wrong"] + counts["healthy, wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
