"""The warning that a float16 activation is climbing toward 65,504."""

import pytest
from run_builder import RunBuilder, Tensor, summary


def findings_of(*outputs, dtype="float16"):
    """A step for each output, given as its largest value or as the fields of a `Tensor`."""
    job = RunBuilder()
    (rank,) = job.ranks
    rank.add_module("Net", ["weight"])
    for output in outputs:
        fields = output if isinstance(output, dict) else {"size": output, "min": 0}
        rank.forward("Net", Tensor(dtype=dtype), Tensor(dtype=dtype, **fields))
        rank.end_step("inference")
    return job.open().findings


def test_a_climbing_output_is_warned_of_once():
    (finding,) = findings_of(40, 400, 4000, 40_000, 60_000)
    assert summary(finding) == ("headroom", "warning", 3, [0])
    assert (finding.where, finding.evidence) == ("Net (model.py:2)", {"largest": 40_000})
    assert "its output reaches 40,000 of at most 65,504" in finding.message


@pytest.mark.parametrize(("largest", "num_findings"), [(32_751, 0), (32_752, 1)])
def test_it_must_reach_half_of_the_range(largest, num_findings):
    assert len(findings_of(1, largest)) == num_findings


@pytest.mark.parametrize(("largest", "num_findings"), [(39_999, 0), (40_000, 1)])
def test_an_output_that_is_large_from_the_start_must_double(largest, num_findings):
    assert len(findings_of(20_000, largest)) == num_findings


@pytest.mark.parametrize(("lowest", "num_findings"), [(-58_000, 1), (-59_000, 0)])
def test_a_value_near_the_lowest_is_a_mask(lowest, num_findings):
    assert len(findings_of(1, {"min": lowest})) == num_findings


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_other_dtypes_have_room(dtype):
    assert findings_of(1, 60_000, dtype=dtype) == []
