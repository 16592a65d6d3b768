"""torchtitan's trainer, with its Llama 3 and its parallel plan, compiled block by block."""

import functools

import pytest
from jobs import only_error, rows
from preloaded import Preloaded

# More than the 20 updates after which a parameter that has not moved is reported.
STEPS = 24
MODULE = "layers.1.feed_forward.w2"
NOT_INSIDE = "modules and operators inside torch.compile regions are not recorded"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    modules = [
        "programs.torchtitan_on_cpu",
        "programs.tiny_llama",
        "torchtitan.models.llama3.config_registry",
        "torch._inductor.compile_fx",
    ]
    with Preloaded(tmp_path_factory.mktemp("torchtitan"), modules) as stack:

        @functools.cache
        def run(*args, steps=STEPS, ranks=2, **options):
            folder = tmp_path_factory.mktemp("job")
            return stack.run_job(folder, "torchtitan_llama.py", f"--steps={steps}", *args, ranks=ranks, **options)

        yield run


def assert_is_unchanged_and_whole(job, bare):
    assert job.losses == bare.losses
    assert [len(losses) for losses in job.losses.values()] == [STEPS, STEPS]
    assert job.updated_steps == {0: list(range(STEPS)), 1: list(range(STEPS))}
    query = "SELECT DISTINCT name FROM calls WHERE name LIKE '%.layers.%' AND step = 10 ORDER BY 1"
    assert rows(job.run, query) == [("Llama3Model.layers.0",), ("Llama3Model.layers.1",)]


def test_a_healthy_job_is_unchanged_and_quiet(train):
    job = train(level="auto")
    assert_is_unchanged_and_whole(job, train())
    assert job.warnings == []


def test_level_module_only_says_that_it_does_not_see_into_the_blocks(train):
    job = train(level="module")
    assert_is_unchanged_and_whole(job, train())
    assert [finding.kind for finding in job.run.findings] == ["missing_records"]
    assert all(NOT_INSIDE in warning for warning in job.warnings)


def test_a_nan_in_a_compiled_block_is_the_cause_of_the_trainers_stop(train):
    error = only_error(train(f"--fault=forward:1:2:{MODULE}", steps=4, level="module", fails=True).run)
    assert (error.kind, error.step, error.ranks) == ("overflow", 2, [1])
    assert f"aten.sqrt (Llama3Model.{MODULE}, module_faults.py" in error.headline
    assert "raised RuntimeError: Loss is not finite" in error.message


def test_with_tensor_parallelism_a_job_is_unchanged_and_its_nan_is_all_that_is_found(train):
    """Four ranks compile, so one job serves for both. The fault is in its last step, in the loss's chunks."""
    args = ("--tensor-parallel=2", "--fault=backward:3:3:lm_head")
    job = train(*args, steps=4, ranks=4, level="auto")
    assert job.losses == train(*args, steps=4, ranks=4).losses
    assert [len(losses) for losses in job.losses.values()] == [4] * 4
    (error,) = job.run.findings
    assert (error.kind, error.step, error.ranks) == ("overflow", 3, [3])
    assert "(backward of _SpoilGradientBackward, Llama3Model.lm_head, module_faults.py" in error.headline
