"""Step time under probe once start-up is over, as a ratio to an unprobed process that takes every other step.

Both run on one core, so a machine whose speed drifts slows them alike. Each pair of processes is one round.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time

from contenders import MODELS, TOOLS, make_training

NUM_WARM_UP_STEPS = 3
STEPS = {"wide": 16, "deep": 128}


def serve(size, tool, pipe):
    """Takes a step at each request. The CPU time counts all threads, and the final flush."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    model, train = make_training(size)
    with tempfile.TemporaryDirectory() as folder:
        # Imports are no part of a step.
        with TOOLS[tool](model, f"{folder}/imports"):
            train(1)
        with TOOLS[tool](model, f"{folder}/run") as each_step:
            train(NUM_WARM_UP_STEPS, each_step)
            pipe.send(None)
            pipe.recv()
            started_s = time.process_time()
            while pipe.recv():
                train(1, each_step)
                pipe.send(None)
        pipe.send((time.process_time() - started_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000))


def one_round(size, tools):
    """By tool, the CPU time of a step and the peak memory in MB."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "torch._dynamo"])
    pipes = {}
    for tool in tools:
        pipes[tool], theirs = context.Pipe()
        context.Process(target=serve, args=(size, tool, theirs)).start()
        pipes[tool].recv()
    for pipe in pipes.values():
        pipe.send(None)
    for step in range(STEPS[size]):
        for pipe in list(pipes.values())[:: 1 if step % 2 else -1]:
            pipe.send(True)
            pipe.recv()
    results = {}
    for tool, pipe in pipes.items():
        pipe.send(False)
        cpu_s, peak_mb = pipe.recv()
        results[tool] = (cpu_s / STEPS[size], peak_mb)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--levels", nargs="+", default=["auto", "module", "op"])
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    tools = [f"probe, level {level}" for level in options.levels]
    for size in options.models:
        rounds = [one_round(size, ["unprobed", *tools]) for _ in range(options.rounds)]
        base_ms = 1000 * statistics.median(results["unprobed"][0] for results in rounds)
        print(f"\n| {size}: {base_ms:.0f} ms a step | CPU time | standard error | extra MB |\n|---|---|---|---|")
        for tool in tools:
            ratios = [results[tool][0] / results["unprobed"][0] for results in rounds]
            error = statistics.stdev(ratios) / len(ratios) ** 0.5
            extra_mb = statistics.median(results[tool][1] - results["unprobed"][1] for results in rounds)
            print(f"| {tool} | {statistics.mean(ratios):.3f} | {error:.3f} | {extra_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main()
