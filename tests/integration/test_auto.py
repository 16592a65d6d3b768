"""Level `auto`: what a healthy step reads, what trouble adds, and what a step would cost on a GPU."""

import ctypes
import math

import pytest
import torch
from jobs import column, llama, loop, rank, rows, seeded, verdict
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from probe.worker_hooks.capture import cheap_tier

MODULES = "SELECT DISTINCT name FROM records WHERE kind = 'module' AND step = {} ORDER BY 1"
DETAILED_STEPS = "SELECT step FROM coverage WHERE list_contains(signals, 'modules') ORDER BY 1"


def train_llama(model, num_steps, shape=(2, 8)):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(num_steps):
        tokens = torch.randint(0, 64, shape)
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_healthy_step_reads_blocks_gradients_and_weights(record):
    run = record(lambda: train_llama(llama(), 2), level="auto")
    inside = ["", ".lm_head", ".model.embed_tokens", ".model.layers.0", ".model.layers.1", ".model.norm"]
    assert column(run, MODULES.format(1)) == [f"LlamaForCausalLM{name}" for name in inside]
    counts = dict(rows(run, "SELECT role, count(*) FROM records WHERE step = 1 AND kind = 'parameter' GROUP BY 1"))
    assert counts == {"grad": 21, "updated": 21, "state": 2, "buffer": 2}
    assert column(run, DETAILED_STEPS) == [0]
    assert run.findings == []


def test_state_and_frozen_weights_take_turns(record):
    def train():
        model = seeded()
        model.fc1.requires_grad_(False)
        loop(model, 1 + cheap_tier.NUM_TURNS, optimizer=torch.optim.Adam(model.fc2.parameters()))

    query = (
        "SELECT name, count(DISTINCT step) FROM records WHERE step > 0 AND role IN ('state', 'parameter') GROUP BY 1"
    )
    names = ["Net.fc1.bias", "Net.fc1.weight", "Net.fc2.bias", "Net.fc2.weight"]
    assert sorted(rows(record(train, level="auto"), query)) == [(name, 1) for name in names]


def test_trouble_brings_detail_and_a_spoilt_weight_is_named(record):
    def train():
        model = seeded()
        loop(model, 5, before=lambda step: step == 3 and model.fc2.weight.data.fill_(torch.nan))

    run = record(train, level="auto")
    assert verdict(run) == ("overflow", 3, [0]) and run.findings[0].where == "Net.fc2.weight"
    assert column(run, DETAILED_STEPS)[:2] == [0, 4]


def test_a_divergence_is_dated_to_its_step(record_ranks):
    def train():
        model = seeded()

        def flip(step):
            if (rank(), step) == (2, 4):
                ctypes.c_uint32.from_address(model.fc1.weight.data_ptr()).value ^= 1 << 8

        loop(DistributedDataParallel(model), 6, before=flip)

    run = record_ranks(train, 3, level="auto")
    assert verdict(run) == ("divergence", 4, [2])
    assert run.findings[0].evidence["cause"] == "outside or optimizer"


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)) for _ in range(2))
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return x


@pytest.mark.parametrize(("level", "is_reentrant"), [("auto", True), ("auto", False), ("module", False)])
@pytest.mark.parametrize("first_bad_step", [0, 4, None])
def test_a_recompute_that_begins_to_differ(record, level, is_reentrant, first_bad_step):
    def train():
        model = seeded(lambda: Checkpointed(is_reentrant))
        steps = []

        def spoil(module, args, output):
            is_due = first_bad_step is not None and steps[-1] >= first_bad_step
            return output + 1e-3 * (is_due and torch._C._current_graph_task_id() != -1)

        model.blocks[1][0].register_forward_hook(spoil)
        loop(model, 4 + cheap_tier.NUM_RECOMPUTE_TURNS, before=steps.append)

    findings = record(train, level=level).findings
    # One that never was equal may be a kernel that is not deterministic.
    assert [finding.kind for finding in findings] == ["silent_corruption"] * (first_bad_step == 4)
    assert all("Checkpointed.blocks.1" in finding.where and finding.step >= 4 for finding in findings)


@pytest.mark.parametrize("batch_size", [8, 2])
def test_what_a_step_of_a_llama_of_1b_parameters_asks_of_a_gpu(record, monkeypatch, batch_size):
    """The model has that one's layers at a small size. Each record counts with the size that it would have there."""
    from probe.worker_hooks.torch.device import device_reader, triton_launches

    real_sizes = {32: 2048, 4: 256, 48: 5632, 64: 32000, 7: 2048, 3: batch_size}
    counts = {"launches": 0, "waits": 0}

    def count(name):
        counts[name] += 1

    class Event:
        query = staticmethod(lambda: True)
        synchronize = staticmethod(lambda: count("waits"))

    def at_real_size(tensor):
        return math.prod(real_sizes.get(size, size) for size in tensor.shape)

    monkeypatch.setattr(device_reader, "STREAMED", ("cpu",))
    monkeypatch.setattr(device_reader, "WITH_TRITON", ("cpu",))
    monkeypatch.setattr(device_reader, "enqueued_so_far", lambda _: Event)
    monkeypatch.setattr(triton_launches.TritonLaunches, "_launch", lambda *_: count("launches"))
    monkeypatch.setattr("probe.worker_hooks.capture.modules.numel", at_real_size)

    def train():
        model = llama(num_hidden_layers=22, num_attention_heads=8, num_key_value_heads=1).bfloat16()
        optimizer = torch.optim.AdamW(model.parameters())
        by_step = []
        for _ in range(4):
            counts.update(launches=0, waits=0)
            tokens = torch.randint(0, 64, (3, 7))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            by_step.append(dict(counts))
        return by_step[1:]

    run = record(train, level="auto")
    assert all(step["launches"] <= 100 and step["waits"] == 1 for step in run.results[0]), run.results
    # A gradient is read once, as that of one block's output and of the next one's input.
    query = "SELECT step, shape, dtype FROM records WHERE step > 0 AND unread IS NULL AND role <> 'grad_input'"
    num_bytes = dict.fromkeys((1, 2, 3), 0)
    for step, shape, dtype in rows(run, query):
        num_bytes[step] += math.prod(real_sizes.get(size, size) for size in shape) * getattr(torch, dtype).itemsize
    assert min(num_bytes.values()) > 4e9 and max(num_bytes.values()) <= 8e9, num_bytes
