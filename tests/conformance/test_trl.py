"""TRL's trainers with LoRA, on two ranks."""

import functools

import pytest
from harness import LEVELS
from jobs import only_error
from preloaded import Preloaded

TRAINERS = ("sft", "dpo", "grpo")
# More than the 20 updates after which a parameter that has not moved is reported.
STEPS = 24
MODULE = "layers.1.mlp.down_proj"
MODEL = "PeftModelForCausalLM.base_model.model.model"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    modules = [*(f"trl.trainer.{name}_trainer" for name in TRAINERS), "programs.tiny_llama"]
    with Preloaded(tmp_path_factory.mktemp("trl"), modules) as preloaded:
        yield preloaded


@pytest.fixture(scope="module")
def train(stack, tmp_path_factory):
    @functools.cache
    def run(trainer, *args, steps=STEPS, **options):
        folder = tmp_path_factory.mktemp(trainer)
        return stack.run_job(folder, "trl_lora.py", trainer, f"--steps={steps}", *args, ranks=2, **options)

    return run


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_healthy_job_is_unchanged_and_quiet(train, trainer, level):
    job = train(trainer, level=level)
    assert job.losses == train(trainer).losses
    assert [len(losses) for losses in job.losses.values()] == [STEPS, STEPS]
    assert job.warnings == []
    assert job.updated_steps == {0: list(range(STEPS)), 1: list(range(STEPS))}


@pytest.mark.parametrize(
    ("trainer", "level", "phase"),
    [
        ("sft", "auto", "forward"),
        ("dpo", "auto", "backward"),
        ("dpo", "module", "forward"),
        ("grpo", "module", "backward"),
    ],
)
def test_a_nan_is_placed(train, trainer, level, phase):
    error = only_error(train(trainer, f"--fault={phase}:1:3:{MODULE}", steps=4, level=level).run)
    assert (error.kind, error.step, error.ranks) == ("overflow", 3, [1])
    assert f"{MODEL}.{MODULE}, module_faults.py" in error.headline
    assert ("backward of" in error.headline) == (phase == "backward")


def test_a_nan_in_a_rollout_is_the_cause_of_the_samplers_crash(train):
    error = only_error(train("grpo", f"--fault=forward:1:2:{MODULE}", steps=4, level="auto", fails=True).run)
    assert (error.kind, error.step, error.ranks) == ("overflow", 2, [1])
    assert f"{MODEL}.{MODULE}, module_faults.py" in error.headline
    assert "then: crash at step 2: rank 1 raised RuntimeError: probability tensor" in error.message


def test_a_write_to_one_ranks_frozen_weight_is_placed(train):
    error = only_error(train("sft", f"--fault=drift:1:3:{MODULE}.base_layer", steps=5, level="module").run)
    assert (error.kind, error.step, error.ranks) == ("divergence", 3, [1])
    assert error.where == f"{MODEL}.{MODULE}.base_layer.weight"
