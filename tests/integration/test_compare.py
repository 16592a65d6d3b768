"""Two runs of one process each: what may differ, and what must be found."""

import functools
import re

import pytest
import torch
from comparisons import cause, only_error, open_without_hook_failures, problems, rows
from jobs import Net, batch, loop, seeded
from reference_pairs import ACT, inject, train
from torch import nn

import probe
from probe.comparison import compare_run

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with probe.attach(folder := tmp_path_factory.mktemp("reference")):
        train()
    return folder


def with_other_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(1 if before > 1 else 2)
    try:
        train()
    finally:
        torch.set_num_threads(before)


HEALTHY = {
    "threads": with_other_threads,
    "autocast": lambda: train(autocast=BF16),
    "bf16 weights": lambda: train(nn.Module.bfloat16),
    "float64": lambda: train(nn.Module.double),
    "eager attention": lambda: train(attn_implementation="eager"),
    "accumulation": lambda: train(num_microbatches=2),
    "accumulation in bf16": lambda: train(num_microbatches=4, autocast=BF16),
}


@pytest.fixture(scope="module")
def healthy_run(tmp_path_factory):
    """Records each of `HEALTHY` once, when it is first asked for."""

    @functools.cache
    def healthy_run(variant):
        with probe.attach(folder := tmp_path_factory.mktemp("healthy")):
            HEALTHY[variant]()
        return open_without_hook_failures(folder)

    return healthy_run


@pytest.mark.parametrize("variant", HEALTHY)
def test_healthy_variants_agree(healthy_run, reference, variant):
    run = healthy_run(variant)
    for comparison in (probe.compare(run, reference), probe.compare(reference, run)):
        assert problems(comparison) == [] and comparison.table.num_rows > 500


@pytest.mark.parametrize("wrapper", ["none", "reentrant", "non-reentrant"])
def test_a_rerun_is_bit_identical_under_any_wrapper(record, reference, wrapper):
    def wrap(model):
        if wrapper != "none":
            model.gradient_checkpointing_enable({"use_reentrant": wrapper == "reentrant"})

    comparison = probe.compare(record(lambda: train(wrap)), reference)
    assert comparison.findings == [] and comparison.unmatched.num_rows == 0
    assert str(comparison).startswith(f"bit-identical in {comparison.table.num_rows} tensors of steps 0-2")


def test_a_compiled_model_is_compared_by_what_is_around_it(record):
    comparison = probe.compare(record(lambda: loop(torch.compile(seeded(), backend="eager"))), record(loop))
    assert comparison.ok and len(rows(comparison, role="grad")) == 3 * 4


@pytest.mark.parametrize(
    ("corrupt", "autocast", "kind", "words"),
    [
        (lambda x: x * 1.002, None, "factor", "times 1.002"),
        (lambda x: x * 1.005, BF16, "factor", "times 1.00"),
        (torch.neg, None, "factor", "times -1.0"),
        (torch.zeros_like, None, "factor", "is zero in the run"),
        (lambda x: x.roll(1, -1), None, "order", "in another order"),
        (lambda x: x.roll(1, 1), BF16, "order", "in another order"),
        (lambda x: x + 1e-4, None, "values", "away from the reference's"),
        (torch.log, None, "non-finite", "NaN"),
        (lambda x: x[..., :1], None, "shape", "shape [4, 16, 1] in the run"),
    ],
)
def test_a_fault_in_forward_is_placed_and_told_apart(record, reference, corrupt, autocast, kind, words):
    comparison = probe.compare(record(lambda: train(inject(ACT, corrupt), num_steps=1, autocast=autocast)), reference)
    assert cause(comparison) == (kind, 0, ACT) and words in str(comparison)
    assert "modeling_llama.py" in comparison.findings[0].source
    statuses = comparison.table["status"].to_pylist()
    first = statuses.index("cause")
    assert set(statuses[:first]) == {"ok"} and statuses.count("cause") == 1
    assert statuses.count("consequence") == comparison.findings[0].evidence["num_consequences"] > 0


@pytest.mark.parametrize(("corrupt", "autocast"), [(lambda x: x * 1.002, None), (lambda x: x.roll(1, 0), BF16)])
def test_a_fault_only_in_backward(record, reference, corrupt, autocast):
    run = record(lambda: train(inject(ACT, corrupt, in_backward=True), num_steps=1, autocast=autocast))
    error = only_error(probe.compare(run, reference))
    assert (error.where, error.evidence["role"]) == (f"LlamaForCausalLM.{ACT}", "grad_input")


def test_a_fault_that_begins_later_is_dated(record, reference):
    calls = iter(range(9))
    run = record(lambda: train(inject(ACT, lambda x: x * (1.01 if next(calls) == 2 else 1))))
    assert cause(probe.compare(run, reference)) == ("factor", 2, ACT)
    assert probe.compare(run, reference, steps="0-1").ok
    assert cause(probe.compare(run, reference, steps=2)) == ("factor", 2, ACT)


def test_code_between_modules_is_placed_between_them(record):
    class Doubling(Net):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x)) * 2)

    comparison = probe.compare(record(lambda: loop(seeded(Doubling))), record(loop))
    assert cause(comparison) == ("factor", 0, "Doubling, before fc2")


def test_the_causes_outside_the_model(record, reference):
    def nudge(model):
        model.model.layers[0].mlp.up_proj.weight.data[3, 3] += 1e-4

    def freeze(model):
        model.model.norm.requires_grad_(False)

    def of(*changes, num_steps=1, **options):
        return probe.compare(record(lambda: train(*changes, num_steps=num_steps, **options)), reference)

    assert cause(of(seed=1)) == ("data", 0, "LlamaForCausalLM")
    assert cause(of(nudge)) == ("weights", 0, "model.layers.0.mlp.up_proj.weight")
    assert cause(of(freeze)) == ("missing", 0, "model.norm.weight")
    assert cause(other := of(lr=2e-3)) == ("hyperparameters", 0, "AdamW.step (lr)")
    assert "lr is 0.002 in the run, and 0.001 in the reference" in str(other)
    assert cause(of(clip=0.01)) == ("hyperparameters", 0, "AdamW.step (clipping)")
    everything = [finding.evidence["cause"] for finding in of(nudge, num_steps=3, seed=1, lr=2e-3).findings]
    assert everything == ["weights", "data", "hyperparameters"]


def test_a_shorter_batch_is_other_data_even_where_weights_are_rounded(record):
    run = record(lambda: loop(seeded().bfloat16(), data=lambda step: batch(step)[:5].bfloat16()))
    assert cause(probe.compare(run, record(loop))) == ("data", 0, "Net")


def test_another_random_state_and_a_noise_floor(record):
    def run(seed, *changes):
        return record(lambda: train(lambda _: torch.manual_seed(seed), *changes, attention_dropout=0.01))

    one, two, three = run(1), run(2), run(3)
    assert probe.compare(run(1), one).findings == []
    assert cause(probe.compare(two, one, steps=0)) == ("random state", 0, "model.layers.0.self_attn, before o_proj")
    assert probe.compare(two, one, noise=three).ok
    assert cause(probe.compare(run(2, inject(ACT, lambda x: x * 4)), one, noise=three, steps=0))[1:] == (0, ACT)


def test_an_optimizer_that_moves_differently(record):
    class Timid(torch.optim.SGD):
        def step(self):
            model.fc2.weight.grad, kept = None, model.fc2.weight.grad
            super().step()
            model.fc2.weight.grad = kept

    class Hasty(torch.optim.SGD):
        def step(self):
            super().step()
            model.fc2.weight.data -= 0.05 * model.fc2.weight.grad

    reference = record(lambda: loop(model := seeded(), optimizer=torch.optim.SGD(model.parameters(), lr=0.05)))
    for optimizer in (Timid, Hasty):
        model = seeded()
        run = record(functools.partial(loop, model, optimizer=optimizer(model.parameters(), lr=0.05)))
        error = only_error(probe.compare(run, reference))
        assert (error.step, error.where, error.evidence["role"]) == (0, "Net.fc2.weight", "updated")


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_is_undone(record, fused):
    def run(scale):
        model, scaler = seeded(), torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for step in range(3):
            with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
                loss = model(batch(step)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    reference = record(lambda: run(None))
    assert problems(probe.compare(record(lambda: run(1024.0)), reference)) == []
    (warning,) = problems(probe.compare(record(lambda: run(2.0**40)), reference))
    assert "the run's loss scaler skipped" in warning


def convolutional():
    blocks = [(nn.Conv2d(size, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)) for size in (3, 8)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(128, 4))


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(768, 4))


@pytest.mark.slow
@pytest.mark.parametrize("make", [convolutional, encoder])
def test_kinks_and_gradients_that_are_only_noise_raise_no_alarm(record, make):
    """ReLU, pooling, and the biases of keys and of what is normalised next. The runs drift apart for 25 steps."""

    def run(dtype):
        model = seeded(make).to(dtype if dtype == torch.float64 else torch.float32)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(25):
            x = torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(step))
            with torch.autocast("cpu", enabled=dtype == BF16):
                output = model(x.to(next(model.parameters()).dtype))
            nn.functional.cross_entropy(output.float(), torch.arange(8) % 4).backward()
            optimizer.step()
            optimizer.zero_grad()

    reference = record(lambda: run(torch.float32))
    for dtype in (BF16, torch.float64):
        comparison = probe.compare(record(functools.partial(run, dtype)), reference)
        assert comparison.ok, f"{dtype}: {comparison}"


def test_experts_whose_tokens_move_with_rounding(record):
    def run(autocast):
        from transformers import MixtralConfig, MixtralForCausalLM

        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
        config = MixtralConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes)
        train(lambda _: MixtralForCausalLM(config), autocast=autocast)

    comparison = probe.compare(record(lambda: run(BF16)), record(lambda: run(None)))
    assert comparison.ok and "rounding has changed a choice" in str(comparison), str(comparison)


def test_level_op_names_the_operator(record):
    reference = record(lambda: train(num_steps=1), level="op")

    def of(*changes, **options):
        return probe.compare(record(lambda: train(*changes, num_steps=1, **options), level="op"), reference)

    inserted = of(inject(ACT, lambda x: x * 1.002))
    assert (
        cause(inserted)[2] == f"aten.mul (LlamaForCausalLM.{ACT})" and "test_compare.py" in only_error(inserted).source
    )
    assert "the reference does not run aten.mul there" in str(inserted)
    changed = of(lambda model: setattr(model.model.norm, "variance_epsilon", 1e-4))
    assert cause(changed)[2] == "aten.add (LlamaForCausalLM.model.norm)"
    assert cause(of(inject(ACT, torch.neg, in_backward=True)))[2] == f"aten.neg (LlamaForCausalLM.{ACT})"
    for fused in (of(attn_implementation="eager"), of(autocast=BF16)):
        assert problems(fused) == [] and len(rows(fused, kind="op")) > 400
        assert any(name.startswith("aten.") for name in fused.unmatched["name"].to_pylist())


def test_levels_and_selections_may_differ(record, reference):
    run = record(lambda: train(inject(ACT, lambda x: x * 1.1)), level="step")
    assert cause(probe.compare(run, reference))[1:] == (0, "LlamaForCausalLM")
    comparison = probe.compare(record(lambda: train(autocast=BF16), steps="1-", include="*.mlp"), reference)
    assert comparison.ok and "only the reference has values of step 0" in str(comparison)
    assert "the option steps is 1- in the run, and all in the reference" in str(comparison)


def test_an_evaluation_in_one_run_shifts_nothing(record):
    def evaluate(_):
        with torch.no_grad():
            model(batch(99))

    model = seeded()
    assert problems(probe.compare(record(lambda: loop(model, before=evaluate)), record(loop))) == []


class Port(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        net = Net()
        self.blocks = nn.ModuleList([nn.ModuleDict({"dense": net.fc1, "tanh": net.act})])
        self.head = net.fc2
        for parameter in self.parameters():
            parameter.data *= 1 + noise

    def forward(self, x):
        return self.head(self.blocks[0].tanh(self.blocks[0].dense(input=x)))


def test_a_port_is_matched_by_its_weights_or_by_a_map(record, tmp_path):
    reference = record(loop)
    assert problems(probe.compare(record(lambda: loop(seeded(Port))), reference)) == []
    converted = record(lambda: loop(seeded(lambda: Port(2e-7))))
    unmapped = probe.compare(converted, reference)
    assert only_error(unmapped).kind == "too_little_overlap" and "only in the run: Port.blocks.0.dense" in str(unmapped)
    quoted_keys = '"blocks.*.dense" = "fc1"\n"blocks.0.tanh" = "act"\nhead = "fc2"'
    nested_keys = 'head="fc2"\nblocks.0.dense="fc1"'
    for content in (quoted_keys, nested_keys):
        (tmp_path / "names.toml").write_text(content)
        mapped = probe.compare(converted, reference, names=tmp_path / "names.toml")
        assert problems(mapped) == []
        assert rows(mapped, name="Port.blocks.0.dense", role="input", step=0)[0]["reference_name"] == "Net.fc1"


def test_too_little_overlap_is_never_ok(record):
    reference = record(loop)
    for run in (record(loop, steps=7), record(loop, task="structure"), record(lambda: loop(num_steps=0))):
        assert only_error(probe.compare(run, reference)).kind == "too_little_overlap"


def test_saved_tensors_give_exact_metrics(record):
    def run(change):
        layer = nn.Identity()
        layer.register_forward_hook(lambda _, args, output: output * change)
        layer(torch.tensor([1.0, 2.0, -4.0, 0.0]))

    change = torch.tensor([1, 1.002, 1.01, 1])
    comparison = probe.compare(record(lambda: run(change), task="tensor"), record(lambda: run(1), task="tensor"))
    (row,) = rows(comparison, role="output")
    x = torch.tensor([1.0, 2.0, -4.0, 0.0], dtype=torch.float64)
    assert row["cosine"] == pytest.approx(torch.cosine_similarity(x, x * change, 0).item(), abs=1e-9)
    assert [row["max_abs_error"], row["max_rel_error"]] == pytest.approx([0.04, 0.01], rel=1e-4)
    assert (row["compared_by"], row["share_beyond_0_1_percent"], row["share_beyond_0_5_percent"]) == (
        "tensor",
        0.5,
        0.25,
    )


def test_long_runs_are_bounded_and_say_so(record, monkeypatch):
    def corrupt(step):
        model.act.forward = torch.sin if step == 30 else torch.tanh

    monkeypatch.setattr(compare_run, "MAX_IDENTICAL_ROWS", 100)
    monkeypatch.setattr(compare_run, "MAX_ROWS", 300)
    monkeypatch.setattr("probe.storage.journal.writer.SEGMENT_BYTES", 20_000)
    model = seeded()
    comparison = probe.compare(record(lambda: loop(model, 50, before=corrupt)), record(lambda: loop(num_steps=50)))
    assert cause(comparison)[1:] == (30, "Net.act") and comparison.table.num_rows < 400
    assert "the limit of 300 tensors was reached" in str(comparison)


def test_a_damaged_run_is_compared_as_far_as_it_goes(record, monkeypatch):
    monkeypatch.setattr("probe.storage.journal.writer.SEGMENT_BYTES", 20_000)
    run, reference = record(lambda: loop(num_steps=12)), record(lambda: loop(num_steps=12))
    sorted(run.path.glob("records/**/*.parquet"))[1].write_bytes(b"PAR1")
    comparison = probe.compare(run.path, reference)
    assert comparison.ok and "missing records in the run" in problems(comparison)[0]


def test_a_clean_comparison_says_how_wide_its_limits_have_become(healthy_run, reference):
    comparison = probe.compare(healthy_run("autocast"), reference)
    (told,) = (finding.message for finding in comparison.findings if finding.where == "limits")
    first, widest = map(float, re.findall(r"([\d.]+)% at step", told))
    assert comparison.ok and first < 1 < widest and f"{first:g}% at step 0" in told
    assert "could be scaled" not in str(probe.compare(healthy_run("threads"), reference))
