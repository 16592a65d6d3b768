"""Kills a process of a running job at a random moment, many times, and checks that no finished step is lost."""

import argparse
import random
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import killing

# Under a launch, each kill costs the start of a Ray.
VICTIMS = ["attached rank"] * 5 + ["watcher", "launched rank", "coordinator", "aggregator", "driver"]


def kill(victim, chance, folder):
    number, delay_s = chance.randrange(killing.NUM_RANKS), chance.uniform(0, 1.5)
    if victim == "attached rank":
        run = killing.kill_attached_rank(folder, number, delay_s)
    elif victim == "watcher":
        run = killing.kill_watcher(folder, delay_s)
    else:
        run = killing.kill_in_launch(folder, number if victim == "launched rank" else victim, delay_s)
    killing.assert_no_step_is_lost(run, folder)
    errors = [(finding.kind, finding.ranks) for finding in run.findings if finding.severity == "error"]
    return errors == ([("crash", [number])] if victim.endswith("rank") else []), run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, whole, right = Counter(), Counter(), Counter()
    for seed in range(parser.parse_args().kills):
        victim = VICTIMS[seed % len(VICTIMS)]
        kills[victim] += 1
        with tempfile.TemporaryDirectory() as folder:
            try:
                is_right, run = kill(victim, random.Random(seed), Path(folder))
            except AssertionError:
                print(f"seed {seed}, {victim}:\n{traceback.format_exc()}", flush=True)
                continue
            whole[victim] += 1
            right[victim] += is_right
            if not is_right:
                print(f"seed {seed}, {victim}:\n{run}", flush=True)
    for victim, count in kills.items():
        print(
            f"{victim}: {count} kills, {whole[victim]} with every finished step, {right[victim]} with the right verdict"
        )
    sys.exit(whole != kills)


if __name__ == "__main__":
    main()
