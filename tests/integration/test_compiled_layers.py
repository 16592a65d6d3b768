"""A forward fault of a compiled model that eager mode does not show is placed between two layers."""

import overflow_injection
import pytest
import torch
from jobs import fingerprint
from overflow_injection import Plan, glitch
from recording import slow
from torch import nn

from probe.worker_hooks.torch.step_replay import replayer

WIDTH = 8
NUM_BLOCKS = 3
BAD_STEP = 2


class Block(nn.Module):
    """Its fault lies between its two layers, or with `is_late` after both."""

    def __init__(self, layer, fault, is_late):
        super().__init__()
        self.first, self.second = layer(), layer()
        self.dropout = nn.Dropout(0.1)
        self.fault, self.is_late = fault, is_late

    def forward(self, x, control):
        hidden = self.dropout(self.first(x).tanh())
        if self.is_late:
            return x + self.spoil(self.second(hidden), control)
        return x + self.second(self.spoil(hidden, control))

    def spoil(self, x, control):
        if self.fault == "hardware":
            return glitch(x, control, torch.ones_like(control))
        return x * (control / control).to(x.dtype) if torch.compiler.is_compiling() else x


class Net(nn.Module):
    def __init__(self, fault, *, is_convolution=False, is_late=False, breaks=False, is_shared=False):
        super().__init__()
        layer = (lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1)) if is_convolution else lambda: nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(layer, fault, is_late) for _ in range(NUM_BLOCKS))
        self.breaks = breaks
        if is_shared:
            self.blocks[1].second.weight = self.blocks[0].second.weight

    def forward(self, x, controls):
        for index, block in enumerate(self.blocks):
            x = block(x, controls[index])
        if self.breaks:
            torch._dynamo.graph_break()
        return x.tanh()


def train(fault, *, block=1, backend="aot_eager", autocast=False, by_block=False, **options):
    """Returns the bits of the weights and of the random state, and the number of compiled graphs."""
    overflow_injection._has_glitched = False
    torch.compiler.reset()
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.manual_seed(0)
    model = Net(fault, **options)
    for part in model.blocks if by_block else [model]:
        part.compile(backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(BAD_STEP + 3):
        controls = torch.ones(NUM_BLOCKS, 1)
        if step == BAD_STEP and block is not None:
            controls[block] = 0
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randn(4, WIDTH, WIDTH), controls).square().mean()
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return fingerprint(model, []), torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs_before


def bounds_of(finding):
    found = finding.evidence["replay"]
    return found["cause"], found["last_finite"], found["first_nonfinite"]


@pytest.mark.parametrize("fault", ["hardware", "compiler"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"autocast": True}),
        slow({"is_convolution": True}),
        slow({"breaks": True}),
        slow({"backend": "inductor", "autocast": True}),
        slow({"backend": "inductor", "is_convolution": True}),
    ],
    ids=str,
)
def test_the_fault_is_bounded_and_the_job_notices_nothing(record, fault, options):
    # Inductor's graphs then come from its cache, without their metadata.
    expected = train(fault, **options)
    run = record(lambda: train(fault, **options), level="auto")
    (finding,) = run.findings
    assert finding.step == BAD_STEP
    assert bounds_of(finding) == (fault, "Net.blocks.1.first", "Net.blocks.1.second")
    assert "in or before Net.blocks.1.second (test_compiled_layers.py:" in finding.message
    assert run.results == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hardware", "compiler"])
@pytest.mark.parametrize(
    ("options", "bounds", "place"),
    [
        ({"is_late": True}, ("1.second", "2.first"), "in or before Net.blocks.2.first ("),
        ({"is_late": True, "block": 2}, ("2.second", None), "in Net ("),
        ({"is_shared": True}, ("1.first", "2.first"), "in or before Net.blocks.2.first ("),
        ({"by_block": True}, ("1.first", "1.second"), "in Net.blocks.1 ("),
    ],
    ids=["between blocks", "after all layers", "shared weight", "by block"],
)
def test_the_verdict_claims_no_more_than_was_seen(record, fault, options, bounds, place):
    (finding,) = record(lambda: train(fault, **options), level="auto").findings
    assert bounds_of(finding) == (fault, *(name and f"Net.blocks.{name}" for name in bounds))
    assert f"on rank 0 {place}" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["transient", "miscompiled"])
def test_under_ddp_with_microbatches(record_ranks, fault):
    plan = Plan(0, "ddp", fault, rank=1, compiled="whole", num_microbatches=2, microbatch=1)
    run = record_ranks(lambda: overflow_injection.train(plan), plan.num_ranks, level="auto")
    assert overflow_injection.score(plan, run) == (True, True), str(run)
    assert run.results == overflow_injection.run_plan(plan)


@pytest.fixture
def saved_reads(monkeypatch):
    """Gets an entry each time that the saved tensors of the job's own pass are looked for."""
    reads = []
    original = replayer.saved_activations

    def counted(outputs, first_node):
        reads.append(first_node)
        return original(outputs, first_node)

    monkeypatch.setattr(replayer, "saved_activations", counted)
    return reads


def test_a_healthy_step_reads_nothing_that_was_saved(record, saved_reads):
    assert record(lambda: train("hardware", block=None), level="auto").findings == []
    assert saved_reads == []


def test_an_output_with_a_harmless_nan_is_not_followed_for_ever(record, saved_reads):
    class Padded(nn.Linear):
        def forward(self, x):
            return nn.functional.pad(super().forward(x), (0, 1), value=torch.nan)

    def train_padded():
        model = Padded(WIDTH, WIDTH)
        model.compile(backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3 * replayer.MAX_REPLAYS):
            model(torch.randn(4, WIDTH))[:, :WIDTH].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert record(train_padded, level="auto").findings == []
    assert len(saved_reads) == replayer.MAX_REPLAYS
