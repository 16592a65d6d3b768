"""State is continuous across loads, resumes and restarts, and the forward pass uses the current weights."""

import copy

import pytest
import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import Net, batch, rank, seeded
from silent_jobs import adam, alarms, at_each_level, facts, fit, loss_of, only_alarm
from torch import nn

import probe

PARTS = {"optimizer": "optimizer_state_lost", "scheduler": "schedule_restarted", "data": "data_restarted"}


class Job:
    """A model, its optimizer and its schedule, with a checkpoint from which a resume may leave a part out."""

    def __init__(self):
        self.model = seeded()
        self.optimizer = adam(self.model)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: (step + 1) / 20)
        self.position = 0

    def train(self, num_steps):
        steps = range(self.position, self.position + num_steps)
        fit(self.model, self.optimizer, steps, after_update=lambda _: self.scheduler.step())
        self.position += num_steps
        return self

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler")}
        return copy.deepcopy(parts) | {"data": self.position}

    def load(self, state, without=None):
        for name in {"model", "optimizer", "scheduler"} - {without}:
            getattr(self, name).load_state_dict(state[name])
        if without != "data":
            self.position = state["data"]
        return self


@at_each_level
@pytest.mark.parametrize("part", PARTS)
def test_a_resume_that_leaves_a_part_out(record, level, part):
    def train(faulty):
        first = Job().train(5)
        state = first.state()
        first.train(2)
        Job().load(state, without=part if faulty else None).train(4)

    finding = only_alarm(record, train, level=level)
    assert (finding.kind, finding.step) == (PARTS[part], 7)
    assert finding.evidence == {"earlier_attempt": None, "earlier_step": 4}


@pytest.mark.parametrize("part", [*PARTS, "model", None])
def test_a_restart_that_leaves_a_part_out(new_folder, tmp_path, part):
    folder = new_folder()
    run_ranks(lambda: torch.save(Job().train(5).state(), tmp_path / "state"), None, folder, level="auto")
    run_ranks(lambda: None, None, folder, level="auto")
    run_ranks(lambda: Job().load(torch.load(tmp_path / "state"), part).train(4).position, None, folder, level="auto")
    run = probe.open(folder)
    expected = [(PARTS | {"model": "weights_not_loaded"})[part]] if part else []
    assert [finding.kind for finding in alarms(run)] == expected, str(run)
    if part in PARTS:
        assert run.findings[0].evidence.items() >= {"earlier_attempt": 0, "earlier_step": 4}.items()


def test_a_schedule_that_starts_over_needs_no_record_of_the_earlier_run(record):
    state = Job().train(5).state()
    finding = only_alarm(record, lambda faulty: Job().load(state, "scheduler" if faulty else None).train(2))
    assert facts(finding) == ("schedule_restarted", 0, "AdamW.step")


def test_moments_that_are_loaded_without_their_count(record):
    def train(faulty):
        state = Job().train(3).state()
        state["optimizer"]["state"][2]["step"] *= not faulty
        Job().load(state).train(2)

    finding = only_alarm(record, train, level="auto")
    assert (finding.kind, finding.step) == ("optimizer_state_lost", 3) and "fc2.weight" in finding.message


def test_a_rerun_a_sweep_and_a_second_phase_are_healthy(new_folder):
    def train():
        Job().train(8)
        job = Job().train(8)
        tuned = Net()
        tuned.load_state_dict(job.model.state_dict())
        fit(tuned, adam(tuned, lr=1e-4), 4)
        fit(tuned, adam(tuned, lr=1e-4), range(4, 8))

    folder = new_folder()
    for _ in range(2):
        run_ranks(train, None, folder, level="auto")
    assert alarms(probe.open(folder)) == []


def test_an_optimizer_that_is_built_again_in_each_epoch(record):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for epoch in range(4):
            fit(model, adam(model) if faulty else optimizer, range(3 * epoch, 3 * epoch + 3))

    assert facts(only_alarm(record, train, level="auto")) == ("optimizer_state_lost", 3, "AdamW.step")


@at_each_level
@pytest.mark.parametrize("by", ["a load", "initialising"])
def test_trained_weights_that_are_overwritten(record, level, by):
    def train(faulty):
        model = seeded()
        initial = copy.deepcopy(model.state_dict())
        optimizer = adam(model)
        fit(model, optimizer, 4)
        if faulty and by == "a load":
            model.load_state_dict(initial)
        elif faulty:
            model.apply(lambda module: isinstance(module, nn.Linear) and module.reset_parameters())
        else:
            model.fc2.weight.data.clamp_(-0.2, 0.2)
        fit(model, optimizer, range(4, 7))

    assert facts(only_alarm(record, train, level=level)) == ("weights_overwritten", 4, "Net")


def test_loaded_weights_that_are_initialised_again(record):
    def train(faulty):
        pretrained = seeded().state_dict()
        model = Net()
        model.load_state_dict(pretrained)
        if faulty:
            model.fc1.weight.data.normal_()
        else:
            model.fc1.load_state_dict(nn.Linear(8, 16).state_dict())
            model.fc2 = nn.Linear(16, 4)
        fit(model, adam(model), 2)

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("weights_overwritten", 0, "Net") and finding.evidence["names"] == ["Net.fc1.weight"]


@pytest.mark.parametrize("is_empty", [False, True])
def test_a_load_that_matches_no_key(record, is_empty):
    def train(faulty):
        saved = seeded().state_dict()
        model = Net()
        prefixed = {f"module.{key}": value for key, value in saved.items()}
        model.load_state_dict({} if is_empty else prefixed, strict=False)
        if not faulty:
            model.load_state_dict(saved)
        fit(model, adam(model), 2)

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("weights_not_loaded", 0, "Net")
    assert ("is empty" if is_empty else "module.fc1.weight") in finding.message


def test_master_weights_from_before_a_load(record):
    def train(faulty):
        pretrained = seeded().state_dict()
        model = Net()
        masters = [parameter.detach().clone() for parameter in model.parameters()]
        model.load_state_dict(pretrained)
        if not faulty:
            torch._foreach_copy_(masters, [parameter.detach() for parameter in model.parameters()])
        optimizer = torch.optim.Adam(masters)
        for step in range(3):
            model.zero_grad()
            loss_of(model, step).backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad
            optimizer.step()
            torch._foreach_copy_([parameter.data for parameter in model.parameters()], masters)

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("stale_weights", 0, "Net") and "master copies" in finding.message


@pytest.mark.parametrize("by", ["assign", "to_empty"])
def test_a_tie_that_is_lost(record, by):
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))
        model[1].weight = model[0].weight
        return model

    def train(faulty):
        saved = {key: value.clone() for key, value in seeded(build).state_dict().items()}
        with torch.device("meta"):
            model = build()
        if by == "to_empty":
            model.to_empty(device="cpu")
        model.load_state_dict(saved, assign=by == "assign")
        if not faulty:
            model[1].weight = model[0].weight
        fit(model, adam(model), 2)

    assert facts(only_alarm(record, train)) == ("tie_lost", 0, "Sequential.0.weight and Sequential.1.weight")


@at_each_level
def test_a_loop_inside_one_autocast_block(record, level):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        with torch.autocast("cpu", enabled=faulty):
            for step in range(3):
                with torch.autocast("cpu"):
                    fit(model, optimizer, range(step, step + 1))
                if not faulty:
                    torch.clear_autocast_cache()

    assert facts(only_alarm(record, train, level=level)) == ("stale_weights", 1, "autocast")


def test_a_worker_that_receives_weights_and_never_uses_them(record_ranks):
    def train(faulty):
        policy, reference = seeded(), seeded()
        optimizer = adam(policy) if rank() == 0 else None
        for step in range(8):
            inbox = copy.deepcopy(policy.state_dict())
            for tensor in inbox.values():
                dist.broadcast(tensor, src=0)
            if optimizer:
                fit(policy, optimizer, range(step, step + 1))
                continue
            if not faulty:
                policy.load_state_dict(inbox)
            with torch.no_grad():
                policy(batch(step))
                if not faulty:
                    reference(batch(step))

    finding = only_alarm(record_ranks, train, 2, level="auto")
    assert facts(finding) == ("stale_weights", 1, "Net") and finding.ranks == [1]
