"""Step time under probe and its peers, as a ratio to the unprobed step just before and after it."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from contenders import FRAMEWORK, MODELS, TOOLS


def in_one_process(python, size, num_steps, tools):
    """Each tool runs between two unprobed blocks. msprobe never unhooks, so it has only the one before."""
    order = ["unprobed", *(name for tool in tools for name in (tool, "unprobed"))]
    order = order[:-1] if tools[0].startswith("msprobe") else order
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "figures.json")
        command = [python, Path(__file__).with_name("contenders.py"), size, str(num_steps), output, *order]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{tools} failed:\n{done.stderr[-3000:]}")
        metrics = [block for _, block in json.loads(output.read_text())]
    for index, tool in enumerate(tools):
        own, around = metrics[2 * index + 1], metrics[2 * index : 2 * index + 3 : 2]
        base = {key: statistics.mean(block[key] for block in around) for key in ("cpu_s", "wall_s")}
        yield tool, {key: own[key] / base[key] for key in base} | {"bytes": own["bytes"], "base_s": base["cpu_s"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="the interpreter of an environment with msprobe")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=3)
    parser.add_argument("--peer-steps", type=int, default=60, help="a cap on the peers' steps, which take minutes")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--steps", type=int, default=60, help="a cap on probe's steps")
    parser.add_argument(
        "--tools",
        default="^(?!.*(self-check|10th|monitors))",
        help="only those whose names match this regular expression",
    )
    options = parser.parse_args()
    ours = [tool for tool in TOOLS if tool.startswith("probe")]
    peers = [(sys.executable, "DebugMode with hashes")] if FRAMEWORK == "torch" else []
    peers += [(options.peer_python, tool) for tool in TOOLS if tool.startswith("msprobe") and options.peer_python]
    ours = [tool for tool in ours if re.search(options.tools, tool)]
    peers = [(python, tool) for python, tool in peers if re.search(options.tools, tool)]
    for size in options.models:
        num_steps, ratios = min(MODELS[size][-1], options.steps), defaultdict(list)
        for turn in range(options.rounds):
            shift = turn % len(ours)  # whichever comes first meets a colder process
            found = list(in_one_process(sys.executable, size, num_steps, ours[shift:] + ours[:shift]))
            for python, tool in peers if turn < options.peer_rounds else ():
                found += in_one_process(python, size, min(num_steps, options.peer_steps), [tool])
            for tool, metrics in found:
                ratios[tool].append(metrics)
        base_ms = 1000 * statistics.median(block["base_s"] for block in ratios[ours[0]])
        print(f"\n| {size}: {base_ms:.0f} ms a step | CPU time (range) | wall time | kB a step |\n|---|---|---|---|")
        for tool, metrics in ratios.items():
            cpu, wall, size_bytes = ([block[key] for block in metrics] for key in ("cpu_s", "wall_s", "bytes"))
            cells = [
                f"{statistics.median(cpu):.2f} ({min(cpu):.2f} to {max(cpu):.2f})",
                f"{statistics.median(wall):.2f}",
            ]
            print(f"| {tool} | {' | '.join(cells)} | {statistics.median(size_bytes) / 1000:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
