"""Megatron-Core. One start of the program runs all its jobs, and each is an attempt of the run."""

import pytest
from harness import SLOW_LEVELS, run_job
from jobs import column, only_error

import probe

JOBS = ("healthy", "slow_learning", "float16", "overflow", "drifting_norm", "untied_embedding", "stale_rollout")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("bare"), "megatron_gpt.py", *JOBS)


@pytest.fixture(scope="module", params=SLOW_LEVELS)
def level(request):
    return request.param


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, level):
    """The job, and the run of each name."""
    folder = tmp_path_factory.mktemp(level)
    job = run_job(folder, "megatron_gpt.py", *JOBS, level=level)
    return job, {name: probe.open(folder / "run", attempt=attempt) for attempt, name in enumerate(JOBS)}


def test_no_loss_changes_with_or_without_a_replay(bare, recorded):
    job, _ = recorded
    assert len(bare.losses[7]) == 2 * 4
    assert job.losses == bare.losses


def test_tensor_pipeline_and_data_parallelism_together_are_quiet(bare, recorded):
    run = recorded[1]["healthy"]
    assert run.findings == []
    assert column(run, "SELECT DISTINCT ended_by FROM steps WHERE step < 4") == ["update"]
    # The schedule frees each stage's output before its backward pass, and divides the loss by the microbatches.
    assert column(run, "SELECT DISTINCT rank FROM records WHERE role = 'loss' ORDER BY 1") == [4, 5, 6, 7]
    losses = column(run, "SELECT max FROM records WHERE role = 'loss' AND rank = 7 ORDER BY seq")
    assert losses == [float.fromhex(loss) / 2 for loss in bare.losses[7]]


def test_weights_that_round_their_masters_moves_away_do_learn(recorded, level):
    run = recorded[1]["slow_learning"]
    query = "SELECT count(DISTINCT hash) FROM records WHERE name = 'GPTModel.decoder.final_layernorm.weight'"
    assert column(run, f"{query} AND role = 'parameter'") == [1]
    spikes = {"auto": [("spike", 20)], "module": []}[level]
    assert [(finding.kind, finding.step) for finding in run.findings] == spikes


def test_updates_that_the_loss_scaler_skips_end_their_steps(recorded):
    run = recorded[1]["float16"]
    assert run.findings == []
    endings = column(run, "SELECT ended_by FROM steps WHERE rank = 0 ORDER BY step")
    num_skips = endings.count("skip")
    assert num_skips and endings == ["skip"] * num_skips + ["update"] * (6 - num_skips) + ["exit"]
    scales = column(run, "SELECT max FROM records WHERE role = 'loss_scale' AND rank = 0 ORDER BY seq")
    assert scales == [2.0 ** (20 - min(step, num_skips)) for step in range(6)]


def test_an_overflow_in_one_ranks_layer_of_the_second_stage(recorded):
    error = only_error(recorded[1]["overflow"])
    assert (error.kind, error.step, error.ranks) == ("overflow", 2, [3])
    replay = error.evidence["replay"]
    assert (replay["operator"], replay["module"]) == ("aten.mul", "GPTModel.decoder.layers.0.mlp.linear_fc1")
    assert replay["cause"] == "data or code"


def test_a_norm_that_drifts_on_one_tensor_parallel_rank(recorded):
    error = only_error(recorded[1]["drifting_norm"])
    assert (error.kind, error.step, error.ranks) == ("divergence", 2, [1])
    assert error.where == "GPTModel.decoder.layers.1.pre_mlp_layernorm.weight"


def test_an_embedding_that_the_stages_no_longer_keep_tied(recorded):
    error = only_error(recorded[1]["untied_embedding"])
    assert (error.kind, error.step, error.ranks) == ("divergence", 2, [0, 1])
    assert error.evidence["cause"] == "gradient"
    assert "embedding.word_embeddings.weight" in error.where and "output_layer.weight" in error.where


def test_a_whole_copy_with_other_names_and_a_stale_matrix(recorded):
    stale, told = recorded[1]["stale_rollout"].findings
    assert (stale.kind, stale.step, stale.ranks) == ("stale_weights", 4, [0])
    assert [tensor["stale_by"] for tensor in stale.evidence["tensors"]] == [1]
    assert told.evidence["not_compared"] == {}
