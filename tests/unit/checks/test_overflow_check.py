"""Which non-finite values are damage, and where they first appeared."""

import pytest
from run_builder import RunBuilder, Tensor, only_finding, summary
from simulated_training import INF, MASK, NAN, Training


def with_fault(faults, num_ranks=3, **options):
    """Two healthy steps, one with the faults, and one more."""
    job = Training(num_ranks, **options)
    job.train(2)
    job.step(faults)
    job.train(1)
    return job


@pytest.mark.parametrize("coverage", [True, False])
@pytest.mark.parametrize("num_ranks", [1, 3])
def test_healthy_training_is_clean(num_ranks, coverage):
    run = with_fault({}, num_ranks, coverage=coverage).open()
    assert run.ok and run.findings == []


@pytest.mark.parametrize(
    ("tensor", "where", "origin", "phrase"),
    [
        ("input", "the input of Net (train.py:10)", "code", "it already held 1 NaN of 32"),
        ("act.output", "Net.act (model.py:1)", "call", "its input was finite (min -1, max 1); its output has 1 NaN"),
        ("loss", "the loss (train.py:11)", "code", "the model's outputs before it were finite"),
        ("fc2.grad_input", "the backward of Net.fc2 (model.py:1)", "call", "its output's gradient was finite"),
        ("fc1.local_grad", "the gradient of Net.fc1.weight (model.py:1)", "call", "every earlier record"),
    ],
)
def test_the_origin_is_traced_back_through_the_all_reduce(tensor, where, origin, phrase):
    finding = only_finding(with_fault({1: {tensor: NAN}}))
    assert summary(finding) == ("overflow", "error", 2, [1])
    assert finding.where == where
    assert finding.evidence["born_in"] == origin
    assert (finding.evidence["damaged_ranks"], finding.evidence["damage_step"]) == ([0, 1, 2], 2)
    assert phrase in finding.message
    assert "ranks 0, 2 through all_reduce #3 on group 0, then 2 of 2 parameters" in finding.message


@pytest.mark.parametrize("coverage", [True, False])
def test_the_evidence_leads_from_the_origin_to_the_damage(coverage):
    finding = only_finding(with_fault({0: {"fc1.output": NAN}}, 1, coverage=coverage))
    origin, path = finding.evidence["birth"], finding.evidence["path"]
    assert (origin["name"], origin["role"], origin["num_nan"]) == ("Net.fc1", "output", 1)
    assert (path[0], path[-1]["name"]) == (origin, "Net")
    assert [(record["role"], record["num_nan"]) for record in finding.evidence["inputs"]] == [("input", 0)]
    assert finding.source == "model.py:1"


def test_two_ranks_with_an_origin_of_their_own_are_both_named():
    finding = only_finding(with_fault({0: {"input": NAN}, 2: {"input": NAN}}))
    assert summary(finding) == ("overflow", "error", 2, [0, 2])


def test_an_overflow_inside_the_all_reduce_is_every_ranks():
    finding = only_finding(with_fault({rank: {"all_reduce.output": INF} for rank in range(3)}))
    assert summary(finding) == ("overflow", "error", 2, [0, 1, 2])
    assert finding.where == "all_reduce #3 on group 0 (train.py:11)"
    assert finding.evidence["born_in"] == "reduction"
    assert "every rank's input was finite" in finding.message


@pytest.mark.parametrize(("role", "phrase"), [("updated", "the updated parameter"), ("state", "state momentum_buffer")])
def test_an_update_that_overflows_from_finite_gradients(role, phrase):
    finding = only_finding(with_fault({0: {f"fc1.{role}": INF}}, 1))
    assert summary(finding) == ("overflow", "error", 2, [0])
    assert finding.where == "SGD.step (Net.fc1.weight, train.py:12)"
    assert f"{phrase} has 1 +Inf of 32" in finding.message


@pytest.mark.parametrize(("dtype", "phrase"), [("float16", "float16 ends at 65,504"), ("float32", 'level="op"')])
def test_the_advice_fits_the_dtype(dtype, phrase):
    assert phrase in only_finding(with_fault({0: {"fc1.output": INF}}, 1, dtype=dtype)).message


def test_an_operator_is_named_with_its_module_and_line():
    job = RunBuilder(level="op")
    (rank,) = job.ranks
    rank.add_module("Net", ["weight"])
    batch, logarithm = Tensor("batch", min=-999), Tensor("log", num_nan=3)
    with rank.call("module", "Net") as call:
        rank.record(call, "input", batch)
        rank.forward("aten.log", batch, logarithm, kind="op", source="model.py:41")
        rank.forward("aten.mul", logarithm, Tensor("product", num_nan=3), kind="op", source="model.py:42")
        rank.record(call, "output", Tensor("product", num_nan=3))
    rank.end_step("inference")
    finding = only_finding(job)
    assert summary(finding) == ("overflow", "error", 0, [0])
    assert (finding.where, finding.source) == ("aten.log (Net, model.py:41)", "model.py:41")
    assert "its input was finite (min -999" in finding.message


def test_a_mask_in_every_step_is_clean():
    job = Training()
    job.train(4, {0: {"fc1.output": MASK}})
    assert job.open().findings == []


@pytest.mark.parametrize("step", [0, 2])
def test_the_layer_that_turns_a_mask_into_nan_is_named(step):
    job = Training()
    job.train(step, {0: {"fc1.output": MASK}})
    job.step({0: {"fc1.output": MASK, "act.output": NAN}})
    finding = only_finding(job)
    assert summary(finding) == ("overflow", "error", step, [0])
    assert finding.where == "Net.act (model.py:1)"
    assert "held 16 -Inf of 32, which looks intended" in finding.message


@pytest.mark.parametrize(("num_neg_inf", "layer"), [(3, "Net.fc1"), (4, "Net.act")])
def test_in_the_first_step_a_mask_must_hide_an_eighth_of_the_tensor(num_neg_inf, layer):
    job = Training()
    job.step({0: {"fc1.output": {"num_neg_inf": num_neg_inf}, "act.output": NAN}})
    assert only_finding(job).where == f"{layer} (model.py:1)"


def test_a_weight_that_was_spoilt_between_updates():
    finding = only_finding(with_fault({1: {"fc2.parameter": NAN}}))
    assert summary(finding) == ("overflow", "error", 2, [1])
    assert (finding.where, finding.evidence["born_in"]) == ("Net.fc2.weight", "stored")
    assert "no recorded update put them there" in finding.message


def test_a_buffer_that_is_infinite_from_the_start_is_clean():
    job = with_fault({}, 1, buffers={"mask": Tensor("mask", num_neg_inf=16)})
    assert job.open().findings == []


def test_a_buffer_that_gains_an_infinity_is_damage():
    job = with_fault({0: {"mask.buffer": {"num_neg_inf": 17}}}, 1, buffers={"mask": Tensor("mask", num_neg_inf=16)})
    finding = only_finding(job)
    assert summary(finding) == ("overflow", "error", 2, [0])
    assert (finding.where, finding.evidence["born_in"]) == ("Net.mask", "stored")


def test_a_weight_that_is_infinite_from_the_start_is_clean():
    job = Training()
    job.train(4, {0: {"fc1.parameter": MASK, "fc1.updated": MASK}})
    assert job.open().findings == []


def test_a_stored_value_may_be_older_than_a_step_that_was_not_recorded():
    job = Training(steps="0,2")
    job.step()
    job.ranks[0].end_step("update", signals=[])
    job.step({0: {"fc1.parameter": NAN}})
    finding = job.open().findings[0]
    assert summary(finding) == ("overflow", "error", 2, [0])
    assert "the step before was not recorded" in finding.message


def test_a_rank_without_records_is_named_as_the_unknown():
    job = Training(3, ranks="0-1")
    job.step({2: {"input": NAN}})
    job.ranks[2].rows["records"].clear()
    job.ranks[2].rows["coverage"][0]["signals"] = []
    finding = job.open().findings[0]
    assert summary(finding) == ("overflow", "error", 0, [2])
    assert finding.evidence["born_in"] == "unseen"
    assert "rank 2 has no records here" in finding.message


def test_a_filter_is_named_as_a_limit():
    finding = only_finding(with_fault({0: {"act.output": NAN}}, 1, exclude=["Net.norm"]))
    assert "was recorded (exclude), so it may have begun earlier" in finding.message


def skip_steps(job, num_steps, first_scale):
    """The scaler halves its scale after each."""
    for index in range(num_steps):
        job.step({0: {"fc2.grad_input": INF}}, loss_scale=first_scale / 2**index)


def test_steps_that_a_scaler_skips_before_it_recovers_are_clean():
    job = Training(dtype="float16")
    skip_steps(job, 10, 2.0**20)
    job.step(loss_scale=1024.0)
    assert job.open().findings == []


@pytest.mark.parametrize(("num_skips", "expected"), [(3, []), (4, [("overflow", "error", 1, [0])])])
def test_four_skips_at_the_end_never_cleared(num_skips, expected):
    job = Training(dtype="float16")
    job.step(loss_scale=64.0)
    skip_steps(job, num_skips, 64.0)
    assert [summary(finding) for finding in job.open().findings] == expected


@pytest.mark.parametrize(("last_scale", "severity"), [(1024.0, "warning"), (512.0, "error")])
def test_a_scaler_that_may_still_be_searching_is_only_a_warning(last_scale, severity):
    job = Training(dtype="float16")
    skip_steps(job, 5, 16 * last_scale)
    finding = only_finding(job)
    assert summary(finding) == ("overflow", severity, 0, [0])
    assert finding.where == "the backward of Net.fc2 (model.py:1)"
    assert (finding.evidence["num_skipped"], finding.evidence["loss_scale"]) == (5, last_scale)
    assert "5 updates in a row were skipped" in finding.message


@pytest.mark.parametrize(("last_scale", "expected"), [(1.0, []), (0.5, [("overflow", "error", 0, [0])])])
def test_while_the_job_runs_only_a_scale_below_one_is_an_error(last_scale, expected):
    job = Training(dtype="float16")
    skip_steps(job, 5, 16 * last_scale)
    job.ranks[0].end("running")
    assert [summary(finding) for finding in job.open().findings] == expected


def test_a_scaler_does_not_excuse_a_nan_in_the_forward_pass():
    job = Training(dtype="float16")
    job.step({0: {"act.output": NAN}}, loss_scale=64.0)
    job.step(loss_scale=32.0)
    assert summary(only_finding(job)) == ("overflow", "error", 0, [0])


def test_a_spoilt_weight_spreads_through_the_all_reduce_of_its_own_step():
    job = Training(3)
    job.train(2)
    job.step({1: {"fc2.parameter": NAN}})
    job.step()
    assert only_finding(job).evidence["spread"]["through"] == "all_reduce #3 on group 0"


def test_a_nan_at_the_address_of_a_freed_mask_is_not_traced_to_it():
    job = RunBuilder(num_ranks=1)
    (rank,) = job.ranks
    with rank.call("module", "Net.mask") as call:
        rank.record(call, "output", Tensor("mask", num_neg_inf=16), storage=7)
    rank.forward("Net.log", Tensor("finite"), Tensor("first", num_nan=1))
    with rank.call("backward", "backward", "user") as call:
        rank.record(call, "loss", Tensor("loss", num_nan=1, shape=()), storage=7)
    rank.end_step()
    assert "Net.log" in only_finding(job).where
