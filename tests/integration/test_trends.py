"""What the monitors find, in real training."""

import pyarrow.dataset as ds
import pytest
import torch
from jobs import Net, average_gradients, batch, loop, rank, seeded
from recording import slow
from text_data import learn, passages, small_llama
from torch.nn.parallel import DistributedDataParallel

import probe

LAYERS = "LlamaForCausalLM.model.layers"


def found(run):
    return [
        (finding.kind, finding.step, finding.ranks, finding.where)
        for finding in run.findings
        if finding.severity != "info"
    ]


@pytest.mark.slow
def test_500_healthy_steps_are_quiet(record):
    run = record(lambda: learn(small_llama(), 500), monitors=True)
    assert run.results[0][-1] < 0.5 * run.results[0][0]
    assert run.findings == [], str(run)


@pytest.mark.slow
def test_a_bad_batch_on_one_rank(cluster, new_folder):
    def train():
        import torch
        from jobs import rank
        from text_data import learn, passages, small_llama

        def data(step):
            return torch.randint(0, 128, (8, 64)) if (step, rank()) == (43, 1) else passages(step)

        learn(DistributedDataParallel(small_llama(num_hidden_layers=1)), 46, lr=1e-2, data=data)

    run = probe.ray.launch(train, 2, output=new_folder(), monitors=20)
    assert found(run) == [("spike", 43, [1], "the loss")] and run.findings == probe.open(run.path).findings, str(run)
    assert set(ds.dataset(run.path / "monitors", partitioning="hive").to_table()["step"].to_pylist()) == {0, 20, 40}
    assert sorted(path.name for path in (run.path / "tensorboard").iterdir()) == ["rank0", "rank1"]


def test_a_spike_is_traced_to_its_layer(record_ranks):
    def train():
        model = seeded(lambda: torch.nn.Sequential(Net(), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
        now = []
        model[0].fc2.forward = lambda x, own=model[0].fc2.forward: own(x) * (300 if now[-1] == (25, 2) else 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        loop(DistributedDataParallel(model), 30, optimizer=optimizer, before=lambda step: now.append((step, rank())))

    assert found(record_ranks(train, 3, monitors=True)) == [("spike", 25, [2], "Sequential.0.fc2")]


@pytest.mark.slow
def test_a_rank_that_stays_unlike_its_peers(record_ranks):
    def train():
        model = seeded(lambda: torch.nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

        def data(step):
            return torch.cat([batch(10 * step + part) for part in range(10)]) * (3 if rank() == 3 else 1)

        loop(model, 22, optimizer=optimizer, data=data, after_backward=lambda _: average_gradients(model.parameters()))

    assert found(record_ranks(train, 4, monitors=True)) == [("outlier", 0, [3], "the input of Linear")]


def test_a_learning_rate_that_collapses_attention(record):
    run = record(lambda: learn(small_llama(), 40, lr=0.3), monitors=5)
    (collapse,) = [finding for finding in run.findings if finding.kind == "attention_collapse"]
    assert collapse.where.startswith(LAYERS) and collapse.where.endswith("self_attn") and collapse.step <= 30


def test_a_layer_that_is_in_no_optimizer_and_one_that_gets_no_gradient(record):
    def train():
        model = small_llama()
        model.spare = torch.nn.Linear(2, 2)
        model.model.norm.requires_grad_(False)
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: output.detach())
        learn(model, 5, parameters=[weight for name, weight in model.named_parameters() if "layers.1.mlp" not in name])

    run = record(train, monitors=True)
    assert found(run) == [("untrained", 0, [0], f"{LAYERS}.{name}") for name in ("0.mlp.up_proj.weight", "1.mlp")]
    assert [finding.evidence["cause"] for finding in run.findings] == ["no gradient", "no optimizer"]


@pytest.mark.parametrize("cause", ["zero gradient", slow("no change")])
def test_a_layer_that_stops_learning(record, cause):
    def train():
        model = seeded()
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in (model.fc1, model.fc2)], 1e-3)

        def before(step):
            if step == 6 and cause == "no change":
                optimizer.param_groups[0]["lr"] = 1e-12
            elif step == 6:
                model.act.register_forward_pre_hook(lambda _, args: args[0] * 0 + args[0].detach())

        loop(model, 28, optimizer=optimizer, before=before)

    run = record(train, monitors=True)
    assert found(run) == [("stalled", 6, [0], "Net.fc1")] and run.findings[0].evidence["cause"] == cause


def test_a_loss_scale_that_grows_is_no_spike(record):
    def train():
        model, scaler = small_llama(), torch.amp.GradScaler("cpu", 1.0, growth_factor=64.0, growth_interval=20)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for step in range(23):
            scaler.scale(model(input_ids=passages(step), labels=passages(step)).loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    assert found(record(train, monitors=True)) == []
