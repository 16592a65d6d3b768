"""What the check of weight syncs costs a job, and how its verdict scales: `python benchmarks/weight_sync.py`.

A trainer and a rollout worker take turns, each in a process of its own. The cost is the time inside the readings and
the hooks, since a difference of two whole runs is far noisier than 1%.
"""

import functools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import probe
from probe._automatic import start_up
from probe.worker_hooks.torch.weights import budget
from probe.worker_hooks.torch.weights.watch import WeightWatch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
from weight_logs import RlJob, llama_weights

NUM_ITERATIONS = 6
NUM_WARM_UP = 2
READINGS = ("before_update", "_on_export", "_log_use")
PER_CALL = ("before_call", "after_call")


class Language:
    """A Llama of 34 million parameters. An iteration samples 32 sequences of 64 tokens, and updates twice."""

    def build(self):
        sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
        return LlamaForCausalLM(LlamaConfig(vocab_size=6000, pad_token_id=0, **sizes))

    def roll_out(self, model):
        start = torch.ones(32, 1, dtype=torch.long)
        return model.generate(start, attention_mask=start, min_new_tokens=64, max_new_tokens=64, do_sample=True)

    def losses(self, model, tokens):
        return (model(part, labels=part).loss for part in tokens.chunk(2))


class Control:
    """An MLP as for CartPole, with no environment. An iteration calls it 4,000 times, and updates 960 times."""

    def build(self):
        return nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2))

    def roll_out(self, model):
        states = torch.randn(4000, 1, 4)
        return states[:, 0], torch.cat([torch.distributions.Categorical(logits=model(own)).sample() for own in states])

    def losses(self, model, batch):
        parts = list(zip(*(own.chunk(32) for own in batch), strict=True))
        return (nn.functional.cross_entropy(model(states), actions) for _ in range(30) for states, actions in parts)


def timed():
    """By method of the watch, the seconds spent in it. As in a long job, half of the savings are gone."""
    spent = dict.fromkeys((*READINGS, *PER_CALL), 0.0)

    def timing(name, method, *args):
        started = time.perf_counter()
        method(*args)
        spent[name] += time.perf_counter() - started

    for name in spent:
        call = functools.partial(timing, name, getattr(WeightWatch, name))
        setattr(WeightWatch, name, lambda *args, call=call: call(*args))
    budget.SAVINGS_S = 0.1
    torch.set_num_threads(1)
    return spent


def worker(job, pipe, output):
    spent = timed()
    os.environ["PROBE_OUTPUT"] = output
    start_up.arm()
    weights = pipe.recv()
    model = job.build().eval()
    for iteration in range(NUM_ITERATIONS):
        if iteration == NUM_WARM_UP:
            spent.update(dict.fromkeys(spent, 0.0))
        model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        with torch.no_grad():
            pipe.send(job.roll_out(model))
        weights = pipe.recv()
    pipe.send(spent)


def trainer(job, pipe, output):
    spent = timed()
    with probe.attach(output, level="auto", live=False):
        model = job.build()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        for iteration in range(NUM_ITERATIONS):
            if iteration == NUM_WARM_UP:
                spent.update(dict.fromkeys(spent, 0.0))
                started = time.perf_counter()
            pipe.send({name: tensor.numpy() for name, tensor in model.state_dict().items()})
            for loss in job.losses(model, pipe.recv()):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        seconds = time.perf_counter() - started
    pipe.send(None)
    of_worker = pipe.recv()
    readings = sum(spent[name] + of_worker[name] for name in READINGS)
    calls = sum(of_worker[name] for name in PER_CALL) - of_worker["_log_use"]
    # The worker is no Ray actor, so it begins to log only once the trainer has ended a step.
    told = next(own for own in probe.open(output).findings if own.kind == "weight_sync").evidence
    print(
        f"{type(job).__name__}: {seconds / (NUM_ITERATIONS - NUM_WARM_UP):.2f} s an iteration, "
        f"readings {readings / seconds:.2%}, the worker's calls {calls / seconds:.2%}, "
        f"{told['num_syncs']} of {NUM_ITERATIONS - 2} syncs checked"
    )


def cost(job):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pairs = zip((trainer, worker), context.Pipe(), strict=True)
        processes = [context.Process(target=role, args=(job, pipe, f"{folder}/run")) for role, pipe in pairs]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


def verdict(num_syncs, num_workers=4):
    job = RlJob(llama_weights(num_layers=36), num_shards=2)
    workers = [job.worker() for _ in range(num_workers)]
    stale = None
    for step, weights in enumerate(job.iterations(num_syncs)):
        # From the middle on, one worker has a fault, which is the slow path.
        stale = stale or (step == num_syncs // 2 and {"embed.weight": weights["embed.weight"]})
        for own in workers:
            own.use(weights | stale if stale and own is workers[0] else weights)
        job.history[:-1] = [None] * step
    size = sum(path.stat().st_size for path in job.path.glob("weights/*/*"))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter()
    [(_, step, _)] = job.warnings()
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
    print(
        f"{num_syncs:,} syncs of {len(weights)} tensors to {num_workers} workers: fault at step {step}, "
        f"{time.perf_counter() - started:.1f} s, {grown:.0f} MB more memory, logs of {size / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    cost(Language())
    cost(Control())
    verdict(300)
    verdict(3000)
