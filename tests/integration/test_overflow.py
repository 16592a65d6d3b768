"""From damage back to its origin, and no alarm for what is meant to be non-finite."""

import pytest
import torch
import torch.distributed as dist
from jobs import Net, average_gradients, batch, loop, only_error, rank, seeded, verdict
from recording import slow
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

LEVELS = ("module", "op")


def with_nan(at_rank, at_step):
    def data(step):
        x = batch(step)
        x[0, 0] = torch.nan if (rank(), step) == (at_rank, at_step) else x[0, 0]
        return x

    return data


@pytest.mark.parametrize("level", ["step", *LEVELS])
def test_a_bad_input_is_traced_through_the_all_reduce(record_ranks, level):
    run = record_ranks(lambda: loop(DDP(seeded()), 4, data=with_nan(2, 1)) and None, 3, level=level)
    assert verdict(run) == ("overflow", 1, [2])
    assert "ranks 0-1 through all_reduce" in run.findings[0].message
    assert "4 of 4 parameters" in run.findings[0].message


@pytest.mark.parametrize("padded_step", [0, 2])
def test_a_nan_in_the_padding_of_a_reduce_scatter_blames_no_rank(record_ranks, padded_step):
    def train():
        model = seeded()
        weight = model.fc1.weight

        def reduce(step):
            padding = torch.full((1,), torch.nan if (rank(), step) == (0, padded_step) else 0.0)
            shard = torch.empty(weight.numel() // 2 + 1)
            dist.reduce_scatter(shard, [torch.cat((half, padding)) for half in weight.grad.view(2, -1)])
            norm = shard[:-1].norm()
            dist.all_reduce(norm)
            for parameter in model.parameters():
                parameter.grad.fill_(norm)

        loop(model, 3, data=with_nan(1, 2), after_backward=reduce)

    assert verdict(record_ranks(train, 2)) == ("overflow", 2, [1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.softmax = nn.Linear(8, 8), nn.Softmax(-1)
        self.hidden = torch.ones(6, 6, dtype=torch.bool).triu(1)

    def forward(self, x):
        return self.softmax((self.project(x) @ x.T).masked_fill(self.hidden, -torch.inf)) @ x


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("at_step", [0, 2])
def test_the_mask_is_innocent_and_the_softmax_is_named(record, level, at_step):
    def train():
        model = seeded(Attention)
        loop(model, before=lambda step: model.hidden[0].fill_(True) if step == at_step else None)

    error = only_error(record(train, level=level))
    assert error.step == at_step
    assert "Attention.softmax" in error.where and "own code" not in error.where
    assert "looks intended" in error.message


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ({"replay": False}, "the backward of Sequential.1"),
        ({}, "backward of SqrtBackward0, Sequential.1"),
        ({"level": "op"}, "backward of SqrtBackward0, Sequential.1"),
    ],
)
def test_a_birth_in_backward(record, options, where):
    def train():
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 4, bias=False), Root(), nn.Linear(4, 4)))
        loop(model, data=lambda step: batch(step) * (step != 1))

    error = only_error(record(train, **options))
    assert error.step == 1 and where in error.where


@pytest.mark.parametrize("level", ["step", slow("module"), "op"])
def test_a_weight_that_was_spoilt_between_updates(record_ranks, level):
    def train():
        model = seeded()

        def spoil(step):
            if (rank(), step) == (1, 2):
                model.fc2.weight.detach().numpy()[0, 0] = float("nan")

        loop(DDP(model), 4, before=spoil)

    run = record_ranks(train, 3, level=level)
    assert verdict(run) == ("overflow", 2, [1])
    assert run.findings[0].where == "Net.fc2.weight"


@pytest.mark.parametrize("level", LEVELS)
def test_running_statistics_that_overflow_while_the_loss_stays_finite(record, level):
    model = nn.Sequential(nn.BatchNorm1d(8), Net())
    error = only_error(
        record(lambda: loop(model, data=lambda step: batch(step) * (1e25 if step == 1 else 1)), level=level)
    )
    assert error.step == 1 and "Sequential.0" in error.where


@pytest.mark.parametrize(("level", "where"), [("module", "Adam.step"), ("op", "aten.addcmul_")])
def test_optimizer_state_that_overflows_from_finite_gradients(record, level, where):
    def train():
        model = seeded()
        huge = lambda step: model.fc1.bias.grad.fill_(1e25) if step == 1 else None  # noqa: E731
        loop(model, optimizer=torch.optim.Adam(model.parameters()), after_backward=huge)

    error = only_error(record(train, level=level))
    assert error.step == 1 and where in error.where and "fc1.bias" in error.where


def test_a_birth_in_an_earlier_step(record):
    def train():
        queue = []

        def data(step):
            queue.append(batch(step).abs().sub(5 * (step == 1)).log())
            return queue[max(step - 2, 0)]

        loop(num_steps=5, data=data)

    error = only_error(record(train, level="op"))
    assert (error.step, error.evidence["damage_step"]) == (1, 3)
    assert error.where.startswith("aten.log")


@pytest.mark.slow
def test_a_birth_inside_a_reduction(record_ranks):
    def train():
        model = seeded()

        def reduce(step):
            model.fc1.bias.grad.fill_(3e38 if step == 1 else 1)
            average_gradients(model.parameters())

        loop(model, after_backward=reduce)

    run = record_ranks(train, 2)
    assert verdict(run) == ("overflow", 1, [0, 1])
    assert run.findings[0].where.startswith("all_reduce")


def test_a_rank_without_records_is_named_as_unknown(record_ranks):
    run = record_ranks(lambda: loop(DDP(seeded()), data=with_nan(2, 1)) and None, 3, ranks="0-1")
    assert verdict(run) == ("overflow", 1, [2])
    assert "rank 2 has no records here" in run.findings[0].message


def test_a_birth_in_a_step_without_records_says_so(record):
    error = only_error(record(lambda: loop(num_steps=5, data=with_nan(0, 1)), steps=[0, 3]))
    assert error.step == 3 and "not recorded" in error.message


def test_the_output_of_an_inference_job_is_damage(record):
    def infer():
        model = seeded()
        with torch.no_grad():
            [model(with_nan(0, 2)(step)) for step in range(4)]

    assert verdict(record(infer)) == ("overflow", 2, [0])


class Constrained(Net):
    """Has -inf in a parameter from the start, an observer that starts at inf, and NaN in rows that nobody uses."""

    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))
        self.register_buffer("lowest", torch.tensor(torch.inf))

    def forward(self, x):
        self.lowest = torch.minimum(self.lowest, x.min())
        scores = (super().forward(x) + self.transitions).softmax(-1)
        return torch.cat([scores, torch.full((1, 4), torch.nan)])


@pytest.mark.parametrize("level", ["step", *LEVELS])
def test_intended_non_finite_values_are_clean(record, level):
    def train():
        model = seeded(Constrained)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step))[:-1].square().mean().backward()
            optimizer.step()

    assert record(train, level=level).findings == []


def scaled_loop(model, num_steps, data=batch, **options):
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", **options)
    for step in range(num_steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(data(step)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def test_a_scaler_that_searches_for_long_is_clean(record):
    assert record(lambda: scaled_loop(seeded(), 20, init_scale=2.0**32)).findings == []


def test_a_run_that_ends_while_the_scaler_searches_is_only_warned_of(record):
    assert [finding.severity for finding in record(lambda: scaled_loop(seeded(), 5, init_scale=2.0**32)).findings] == [
        "warning"
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_a_scaler_that_never_recovers(record, level):
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 4, bias=False), Root()))
    run = record(lambda: scaled_loop(model, 8, lambda step: batch(step) * (step < 2), init_scale=64.0), level=level)
    assert verdict(run) == ("overflow", 2, [0])
    assert "6 updates in a row were skipped" in run.findings[0].message and "Sequential.1" in run.findings[0].where


def test_float16_that_climbs_toward_its_limit_earns_a_warning(record):
    def infer():
        model = nn.Sequential(nn.Linear(8, 4, bias=False)).half()
        nn.init.ones_(model[0].weight)
        with torch.no_grad():
            [model(torch.full((1, 8), 5.0 * 10**step).half()) for step in range(4)]

    (finding,) = record(infer).findings
    assert (finding.kind, finding.severity, finding.step) == ("headroom", "warning", 3)
    assert "Sequential.0" in finding.where


def test_a_crash_on_the_nan_is_its_consequence(record_ranks):
    def train():
        model = DDP(seeded())
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(3):
            loss = model(with_nan(1, 1)(step)).sum()
            assert loss.isfinite()
            loss.backward()
            optimizer.step()
        dist.barrier()

    run = record_ranks(train, 3, may_fail=True)
    assert verdict(run) == ("overflow", 1, [1])
    assert [entry["kind"] for entry in run.findings[0].evidence["consequences"]] == ["crash"]


def test_the_bad_batch_is_saved_with_its_random_state(record):
    states = []

    def data(step):
        torch.rand(1)
        states.append(torch.get_rng_state().numpy())
        return with_nan(0, 3)(step)

    run = record(lambda: loop(num_steps=8, data=data), keep_batches=2)
    kept = run.batch()
    assert sorted(kept) == ["input.0", "random_state.numpy", "random_state.python", "random_state.torch"]
    assert torch.from_numpy(kept["input.0"]).nan_to_num().equal(with_nan(0, 3)(3).nan_to_num())
    assert (kept["random_state.torch"] == states[3]).all()
    assert (run.batch(step=2)["input.0"] == batch(2).numpy()).all()
    with pytest.raises(Exception, match=r"It has steps \[2, 3\]"):
        run.batch(step=1)
    assert not (record(loop, keep_batches=2).path / "tensors").exists()


def test_a_constant_written_into_a_weight_names_both_the_line_and_the_weight(record):
    model = seeded()

    def spoil(step):
        if step == 1:
            model.fc2.weight.data[0, 0] = torch.nan

    error = only_error(record(lambda: loop(model, before=spoil), level="op"))
    assert error.step == 1 and "spoil, test_overflow.py" in error.where and "written into Net.fc2.weight" in error.where


def test_a_late_callback_does_not_make_a_victim_look_like_the_birth(record_ranks):
    def train():
        from probe.worker_hooks.torch.hooks.open_calls import OpenCalls

        OpenCalls._on_done = lambda *args: None
        loop(DDP(seeded()), data=with_nan(2, 1))

    assert verdict(record_ranks(train, 3, level="op")) == ("overflow", 1, [2])


@pytest.mark.parametrize("level", ["auto", "module"])
def test_a_collective_that_only_logs_is_not_the_carrier(record_ranks, level):
    def train():
        model = DDP(seeded())
        model.register_forward_hook(lambda _, __, output: dist.all_gather(list(torch.empty(3, 6, 4)), output.detach()))
        loop(model, data=with_nan(2, 1))

    run = record_ranks(train, 3, level=level)
    assert only_error(run).evidence["spread"]["through"].startswith("all_reduce")
