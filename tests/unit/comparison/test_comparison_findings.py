"""Comparisons of runs that are written as tables: root causes, caveats, and what happens when comparing fails."""

import json

import pytest
from commands import command
from comparisons import cause, only_error, problems, rows
from simulated_training import NAN, Training

import probe
from probe.comparison import runs
from probe.comparison.findings import root_causes
from probe.comparison.findings.evidence import ConfigurationEvidence, DifferenceEvidence
from probe.comparison.numerics.tolerance import Tolerance
from probe.storage import events

NUM_STEPS = 4
DOUBLED = {"size": 2.0}


def trained(faults_by_step=None, **config):
    job = Training(**config)
    for step in range(NUM_STEPS):
        job.step({0: (faults_by_step or {}).get(step, {})})
    return job


@pytest.fixture(scope="module")
def reference():
    return trained().write()


def test_a_difference_is_made_of_parts_and_typed_evidence(reference):
    run = trained({1: {"act.output": DOUBLED}, 3: {"fc1.output": DOUBLED}})
    comparison = probe.compare(run.write(), reference)
    error = only_error(comparison)
    consequences = rows(comparison, status="consequence")
    assert error.headline == "difference at step 1 on rank 0 in Net.act (model.py:2)"
    assert error.details[0] == "its output is the reference's times 2.0"
    assert error.details[-1] == f"{len(consequences)} later tensors differ as a consequence"
    assert error.advice.startswith("look for a sum where the other run has a mean")
    assert {row["step"] for row in consequences} == {1, 3}
    assert error.evidence["factor"] == 2.0
    assert error.evidence["first_consequences"][0] == "input of Net.fc2"
    assert DifferenceEvidence.__required_keys__ <= error.evidence.keys() <= DifferenceEvidence.__annotations__.keys()


def test_only_the_first_cause_is_explained(reference, monkeypatch):
    explained_steps = []
    from_tensor = root_causes.from_tensor

    def spy(pairing, step, *arguments):
        explained_steps.append(step)
        return from_tensor(pairing, step, *arguments)

    monkeypatch.setattr(root_causes, "from_tensor", spy)
    run = trained({step: {"act.output": DOUBLED} for step in range(NUM_STEPS)})
    assert cause(probe.compare(run.write(), reference)) == ("factor", 0, "Net.act")
    assert explained_steps == [0]


def test_later_data_and_hyperparameters_are_each_reported_once(reference):
    other_data = {"input": {"size": 3.0}}
    run = trained({0: {"act.output": DOUBLED}, 1: other_data, 2: other_data | {"lr": 0.2}, 3: {"lr": 0.2}})
    errors = [finding for finding in probe.compare(run.write(), reference).findings if finding.severity == "error"]
    causes = [(error.evidence["cause"], error.step) for error in errors]
    assert causes == [("factor", 0), ("data", 1), ("hyperparameters", 2)]
    assert errors[2].evidence["hyperparameters"] == [{"name": "lr", "run": "0.2", "reference": "0.1"}]


def test_a_nan_in_one_run_points_to_probe_check(reference):
    error = only_error(probe.compare(trained({2: {"fc1.output": NAN}}).write(), reference))
    assert error.details[0] == "its output has 1 NaN and 0 Inf in the run, and 0 NaN and 0 Inf in the reference"
    assert error.advice == "run probe check on the run that has them, to find where they first appeared"


def test_dumps_with_only_checksums_are_compared_by_them(tmp_path):
    def dump(name, output_checksum):
        tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 8]}
        call = {"input_args": [tensor | {"md5": "00000001"}], "output": [tensor | {"md5": output_checksum}]}
        folder = tmp_path / name / "step0" / "rank0"
        folder.mkdir(parents=True)
        content = {"task": "statistics", "level": "L1", "data": {"Torch.abs.0.forward": call}}
        (folder / "dump.json").write_text(json.dumps(content))
        return tmp_path / name

    reference = dump("reference", "00000002")
    assert probe.compare(dump("same", "00000002"), reference).ok
    error = only_error(probe.compare(dump("other", "00000003"), reference))
    assert (error.evidence["cause"], error.evidence["role"]) == ("checksum", "output")
    assert "with statistics" in error.advice


def test_events_tell_of_lost_rows_and_of_other_settings(reference):
    job = trained()
    job.ranks[0].event(events.Gap("the disk was full"))
    job.ranks[0].event(events.Settings({"deterministic": True}))
    comparison = probe.compare(job.write(), reference)
    assert problems(comparison) == ["missing records in the run: rank 0: the disk was full"]
    (configuration,) = [finding for finding in comparison.findings if finding.kind == "configuration"]
    change = {"name": "deterministic", "run": "true", "reference": "absent"}
    assert configuration.evidence == ConfigurationEvidence(changes=[change])


def test_too_little_overlap_has_its_advice_apart(reference):
    error = only_error(probe.compare(reference, reference, steps=NUM_STEPS + 1))
    assert (error.kind, error.details, error.advice) == ("too_little_overlap", (), "record the same steps in both")


@pytest.mark.parametrize(("owner", "function"), [(Tolerance, "limits"), (runs, "caveats")])
def test_a_comparison_that_fails_never_passes_as_clean(reference, monkeypatch, owner, function):
    assert probe.compare(reference, reference).ok

    def fail(*arguments):
        raise ZeroDivisionError("injected")

    monkeypatch.setattr(owner, function, fail)
    with pytest.raises(probe.ProbeError, match="ZeroDivisionError: injected"):
        probe.compare(reference, reference)
    done = command("compare", reference, reference, "--json")
    assert done.returncode == 2
    assert '"ok": true' not in done.stdout
