"""A slice of `make differential`: results, exceptions, warnings and lifetimes are the same with probe and without."""

import pytest
from differential import harm
from random_extras import INTERLUDES, SURROUNDINGS
from random_models import LAYERS
from random_programs import COMPILERS, TRACERS, Program, generate
from random_updates import UPDATES

_QUIET_INTERLUDES = ("copy_and_pickle", "inspect_torch", "overwritten_weights", "drop_a_model")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_random_program(seed):
    assert harm(generate(seed)) is None


def test_all_layers():
    assert harm(Program(0, tuple(LAYERS), "foreach", interludes=_QUIET_INTERLUDES), ["op"]) is None


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [*TRACERS, *COMPILERS])
def test_each_compiler(compiler):
    num_ranks = 2 if compiler == "compile" else None
    assert harm(Program(0, ("masked", "residual"), compiler=compiler, num_ranks=num_ranks), ["module", "op"]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature",
    [
        *({"update": name} for name in UPDATES),
        *({"surroundings": (name,)} for name in SURROUNDINGS),
        *({"interludes": (name,)} for name in INTERLUDES),
    ],
    ids=str,
)
def test_each_feature(feature):
    assert harm(Program(0, ("batch norm",), **feature), ["auto", "op"]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        Program(0, ("makes modules",), compiler="compile one layer"),
        Program(0, ("convolution",), compiler="jit.trace"),
        Program(0, (), surroundings=("function_mode",), interludes=("load_in_workers",), num_ranks=2),
    ],
    ids=["a module made in a graph", "a traced convolution", "a function mode"],
)
def test_features_that_meet(program):
    assert harm(program) is None


def test_a_difference_is_noticed():
    def sees_probe(program):
        from probe.worker_hooks import session

        return [("is recorded", session.current is not None)]

    assert harm(Program(0, ()), run=sees_probe).startswith("level step: ('is recorded'")
