"""On one GPU: the kernel beside `torch.sum`, and the step time of a Llama of 1.1B parameters in bf16."""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import probe
from probe.worker_hooks.torch.reader import TorchReader

LENGTH = 2048
# probe searches the heap in a job's first steps.
NUM_WARM_UP_STEPS = 5
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000}


def device_s(function, tensors):
    """A call's time on the device, with the host ahead of it. The tensors take turns, so that none stays cached."""
    times = []
    for _ in range(6):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(20_000_000)
        start.record()
        for tensor in tensors * 4:
            function(tensor)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / (4 * len(tensors)))
    return statistics.median(times[1:])


def time_kernel():
    reader = TorchReader()
    cases = {
        "fp32": (torch.float32, lambda x: x),
        "bf16": (torch.bfloat16, lambda x: x),
        "fp16": (torch.float16, lambda x: x),
        "bf16, heads transposed": (torch.bfloat16, lambda x: x.view(-1, 32, 64).transpose(0, 1)),
        "bf16, transposed": (torch.bfloat16, lambda x: x.view(-1, 2048).t()),
        "bf16, with NaN throughout": (torch.bfloat16, torch.log),
    }
    print("| 128 MB | time | GB/s | to `torch.sum` |\n|---|---|---|---|")
    for name, (dtype, prepare) in cases.items():
        tensors = [prepare(torch.randn((128 << 20) // dtype.itemsize, dtype=dtype, device="cuda")) for _ in range(4)]
        own_s = device_s(reader.read, tensors)
        sum_s = device_s(torch.sum, tensors)
        print(f"| {name} | {1e6 * own_s:.0f} us | {(128 << 20) / own_s / 1e9:,.0f} | {own_s / sum_s:.2f} |")
    small = torch.randn(256, device="cuda")
    on_device_s = device_s(reader.read, [small] * 50)
    started_s = time.perf_counter()
    for _ in range(1000):
        reader.read(small)
    on_host_s = (time.perf_counter() - started_s) / 1000
    print(f"256 elements: {1e6 * on_device_s:.1f} us on the device, {1e6 * on_host_s:.1f} us on the host", flush=True)


def make_training(compiled):
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(num_attention_heads=32, num_key_value_heads=4, use_cache=False, **SIZES)
        model = LlamaForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if compiled == "blocks":
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    elif compiled == "whole":
        model.compile(dynamic=False)

    def train(num_steps, batch):
        for _ in range(num_steps):
            tokens = torch.randint(0, SIZES["vocab_size"], (batch, LENGTH), device="cuda")
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


class Block(NamedTuple):
    step_s: float
    peak_mb: float


def time_block(train, level, num_steps, batch):
    """By the device's clock, so that the host keeps its lead from the first steps."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with tempfile.TemporaryDirectory() as folder, probe.attach(folder, level=level) if level else nullcontext():
        train(NUM_WARM_UP_STEPS if level else 1, batch)
        torch.cuda.reset_peak_memory_stats()
        start.record()
        train(num_steps, batch)
        end.record()
        end.synchronize()
    return Block(start.elapsed_time(end) / 1000 / num_steps, torch.cuda.max_memory_allocated() / 1e6)


def time_steps(train, batch, levels, num_steps, num_rounds):
    """Each probed block lies between two unprobed ones."""
    train(2, batch)
    bases = [time_block(train, None, num_steps, batch)]
    print(f"\n| {batch} x {LENGTH} | unprobed step | wall time (range) | extra MB on the device |\n|---|---|---|---|")
    for level in levels:
        ratios = []
        for _ in range(num_rounds):
            own = time_block(train, level, num_steps, batch)
            bases.append(time_block(train, None, num_steps, batch))
            ratios.append(own.step_s / statistics.mean(base.step_s for base in bases[-2:]))
        base_ms = 1000 * statistics.median(base.step_s for base in bases)
        times = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"| {level} | {base_ms:.1f} ms | {times} | {own.peak_mb - bases[-1].peak_mb:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 2])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--levels", nargs="+", default=["auto", "step", "module", "op"])
    parser.add_argument("--compile", nargs="?", const="blocks", choices=["blocks", "whole"])
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    time_kernel()
    train = make_training(options.compile)
    for batch in options.batches:
        time_steps(train, batch, options.levels, options.steps, options.rounds)


if __name__ == "__main__":
    main()
