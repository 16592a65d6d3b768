"""`probe import` on large dumps: one real step of the deep Llama at level mix, as many ranks and steps."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NUM_RANKS = 8
DUMP_ONE_STEP = """
import sys, contenders
model, train = contenders.make_training("deep")
with contenders.with_msprobe("mix", "statistics")(model, sys.argv[1]) as each_step:
    train(1, each_step)
"""


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def timed(*args):
    started_s = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "probe", *args], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - started_s:.1f} s, peak {usage.ru_maxrss / 1000:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the interpreter of an environment with msprobe")
    parser.add_argument("--sizes-mb", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, peer = Path(name), Path(options.peer_python).absolute()
        subprocess.run([peer, "-c", DUMP_ONE_STEP, name], cwd=Path(__file__).parent, check=True, capture_output=True)
        (real,) = (scratch / "step0").iterdir()
        for size_mb in options.sizes_mb:
            dump, run = scratch / f"dump-{size_mb}", scratch / f"run-{size_mb}"
            for index in range(NUM_RANKS * -(-size_mb * 10**6 // size_of(real) // NUM_RANKS)):
                (folder := dump / f"step{index // NUM_RANKS}/rank{index % NUM_RANKS}").mkdir(parents=True)
                for path in real.iterdir():
                    os.link(path, folder / path.name)
            imported = timed("import", dump, "-o", run)
            print(
                f"{size_of(dump) / 1e6:.0f} MB to {size_of(run) / 1e6:.0f} MB: {imported}; check: {timed('check', run)}"
            )


if __name__ == "__main__":
    main()
