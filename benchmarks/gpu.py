"""On one GPU: the kernel beside `torch.sum`, and the step time of a Llama of 1.1B parameters in bf16."""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
from contenders import TOOLS
from transformers import LlamaConfig, LlamaForCausalLM

from probe.worker_hooks.torch.reader import TorchReader

LENGTH = 2048
NUM_WARM_UP_STEPS = 2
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


def make_training(is_compiled):
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(num_attention_heads=32, num_key_value_heads=4, use_cache=False, **SIZES)
        model = LlamaForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if is_compiled:
        for layer in model.model.layers:
            layer.compile()

    def train(num_steps, batch):
        for _ in range(num_steps):
            tokens = torch.randint(0, SIZES["vocab_size"], (batch, LENGTH), device="cuda")
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def step_s(train, tool, num_steps, batch):
    """The mean time of a step under a tool, once its first steps are over."""
    with tempfile.TemporaryDirectory() as folder, TOOLS[tool](None, folder) if tool else contextlib.nullcontext():
        train(NUM_WARM_UP_STEPS, batch)
        torch.cuda.synchronize()
        started_s = time.perf_counter()
        train(num_steps, batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - started_s) / num_steps


def time_steps(batches, levels, num_steps, num_rounds, is_compiled):
    train = make_training(is_compiled)
    tools = [f"probe, level {level}" for level in levels]
    for batch in batches:
        step_s(train, "probe, level op", 2, batch)  # kernels are compiled once, and cached on disk
        bases = [step_s(train, None, num_steps, batch)]
        ratios = {tool: [] for tool in tools}
        for tool in tools * num_rounds:
            if tool.endswith("level op") and ratios[tool]:  # it is slow, and far above the noise
                continue
            own_s = step_s(train, tool, num_steps, batch)
            bases.append(step_s(train, None, num_steps, batch))
            ratios[tool].append(own_s / statistics.mean(bases[-2:]))
        print(
            f"\n| {batch} x {LENGTH}: {1000 * statistics.median(bases):.0f} ms a step | wall time (range) |\n|---|---|"
        )
        for tool, found in ratios.items():
            print(f"| {tool} | {statistics.median(found):.3f} ({min(found):.3f} to {max(found):.3f}) |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 2])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--levels", nargs="+", default=["auto", "step", "module", "op"])
    parser.add_argument("--compile", action="store_true", help="block by block")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    time_kernel()
    time_steps(options.batches, options.levels, options.steps, options.rounds, options.compile)


if __name__ == "__main__":
    main()
