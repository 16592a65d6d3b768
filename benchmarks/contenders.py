"""One measurement: a Llama trains for some steps under one tool. It runs in whichever environment has that tool."""

import contextlib
import importlib.util
import json
import sys
import tempfile
import time
from pathlib import Path

FRAMEWORK = "torch" if importlib.util.find_spec("torch") else "mindspore"
# hidden, FFN, layers, heads, vocabulary, batch, length, steps
MODELS = {"wide": (512, 1376, 4, 8, 4096, 2, 256, 10), "deep": (64, 176, 16, 4, 512, 2, 64, 60)}


@contextlib.contextmanager
def unprobed(model, folder):
    yield contextlib.nullcontext


def with_probe(live=False, **capture):
    """The watcher is a process of its own, and has its own benchmark."""

    @contextlib.contextmanager
    def tool(model, folder):
        import probe

        with probe.attach(folder, live=live, **capture):
            yield contextlib.nullcontext

    return tool


def with_msprobe(level, summary_mode):
    @contextlib.contextmanager
    def tool(model, folder):
        from msprobe.pytorch import PrecisionDebugger

        settings = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": summary_mode}
        config = {"task": "statistics", "dump_path": folder, "rank": [], "step": [], "level": level}
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config | {"statistics": settings}))
        debugger = PrecisionDebugger(config_path=str(path))

        @contextlib.contextmanager
        def each_step():
            debugger.start(model)
            yield
            debugger.stop()
            debugger.step()

        yield each_step

    return tool


@contextlib.contextmanager
def with_debug_mode(model, folder):
    from torch.utils._debug_mode import DebugMode

    @contextlib.contextmanager
    def each_step():
        with DebugMode(), DebugMode.log_tensor_hashes():
            yield

    yield each_step


TOOLS = {
    "unprobed": unprobed,
    "probe, level step": with_probe(level="step"),
    "probe, level auto": with_probe(level="auto"),
    "probe, level module": with_probe(level="module"),
    "probe, level op": with_probe(level="op"),
    "probe, no step selected": with_probe(steps=10**9),
    "probe, every 10th step": with_probe(steps="every 10"),
    "probe, every 10th step, all monitors": with_probe(steps="every 10", monitors=10),
    "probe, level module, all monitors at every step": with_probe(monitors=1),
    "probe, self-check": with_probe(task="self_check"),
    "probe, self-check, unperturbed": with_probe(task="self_check", self_check={"perturb": False}),
    "DebugMode with hashes": with_debug_mode,
    "msprobe L0": with_msprobe("L0", "statistics"),
    "msprobe L0, checksums": with_msprobe("L0", "md5"),
    "msprobe mix": with_msprobe("mix", "statistics"),
    "msprobe mix, checksums": with_msprobe("mix", "md5"),
}


def make_training(size):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    hidden, ffn, layers, heads, vocabulary, batch, length, _ = MODELS[size]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocabulary}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=heads, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def train(num_steps, each_step=contextlib.nullcontext):
        for _ in range(num_steps):
            with each_step():
                tokens = torch.randint(0, vocabulary, (batch, length))
                model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return model, train


def measure(model, train, tool, num_steps):
    """Per step, over the whole block: entry and the final flush included, and the CPU time of all threads."""
    with tempfile.TemporaryDirectory() as folder:
        cpu_s, wall_s = time.process_time(), time.perf_counter()
        with TOOLS[tool](model, folder) as each_step:
            train(num_steps, each_step)
        cpu_s, wall_s = time.process_time() - cpu_s, time.perf_counter() - wall_s
        num_bytes = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {"cpu_s": cpu_s / num_steps, "wall_s": wall_s / num_steps, "bytes": num_bytes / num_steps}


def main(size, num_steps, output, *tools):
    if FRAMEWORK == "torch":
        model, train = make_training(size)
    else:
        model, train = importlib.import_module("mindspore_llama").make_training(*MODELS[size][:-1])
    train(2)
    if any(tool.startswith("probe") for tool in tools):
        measure(model, train, "probe, level module", 1)  # imports are no part of a step
    elif any(tool.startswith("msprobe") for tool in tools):
        import msprobe.pytorch  # noqa: F401
    Path(output).write_text(json.dumps([(tool, measure(model, train, tool, int(num_steps))) for tool in tools]))


if __name__ == "__main__":
    main(*sys.argv[1:])
