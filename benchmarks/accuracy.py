"""Plants faults at random in DDP, FSDP2, tensor-parallel and pipeline jobs, and scores the verdicts."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import real_gpu


def at_levels_module_and_op(seeds, manner):
    import fault_injection

    counts = Counter()
    for seed in seeds:
        plan = fault_injection.make_plan(seed)
        with tempfile.TemporaryDirectory() as folder:
            wrong, run = fault_injection.judge(plan, folder, manner)
            is_warned = not plan.fault and any(finding.severity == "warning" for finding in run.findings)
            if wrong or is_warned:
                print(f"{wrong or 'warning'}: {plan}\n{run}\n", flush=True)
        kind = "faulty" if plan.fault else "healthy"
        counts.update({kind: 1, f"{kind}, wrong": bool(wrong), "warned": is_warned})
    print(f"{counts['faulty'] - counts['faulty, wrong']} of {counts['faulty']} faults placed correctly")
    print(
        f"{counts['healthy, wrong']} false alarms and {counts['warned']} warnings in {counts['healthy']} healthy runs"
    )
    return not counts["faulty, wrong"] + counts["healthy, wrong"]


def at_level_auto(seeds, backend, manner):
    import overflow_injection

    counts = Counter()
    for seed in seeds:
        plan = overflow_injection.make_plan(seed, backend)
        with tempfile.TemporaryDirectory() as folder:
            is_placed, is_explained, run = overflow_injection.judge(plan, folder, manner=manner)
            if not (is_placed and is_explained):
                print(f"placed: {is_placed}, explained: {is_explained}: {plan}\n{run}\n", flush=True)
        if plan.fault:
            counts.update(faulty=1, placed=is_placed, explained=is_explained, compiled=bool(plan.compiled))
        else:
            counts.update(healthy=1, alarms=not is_placed)
    print(f"level auto: {counts['faulty']} faults, {counts['compiled']} of them in compiled models")
    print(f"{counts['placed']} placed to rank, step and block, and {counts['explained']} to operator and cause")
    print(f"{counts['alarms']} false alarms in {counts['healthy']} healthy runs")
    return not counts["alarms"] and counts["explained"] >= 0.95 * counts["faulty"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="at levels module and op; half of them are healthy")
    parser.add_argument("--auto-runs", type=int, default=150, help="a third of them are healthy")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--gpu", action="store_const", const=real_gpu.MANNER, dest="manner")
    options = parser.parse_args()
    first = options.first_seed
    is_right = at_levels_module_and_op(range(first, first + options.runs), options.manner)
    is_right &= at_level_auto(range(first, first + options.auto_runs), options.backend, options.manner)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
