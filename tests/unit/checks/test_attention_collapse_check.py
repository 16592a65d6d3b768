"""Attention whose entropy falls to nothing while its logits grow."""

import pytest
from run_builder import RunBuilder, summary

HEALTHY = (3.0, 10.0)
COLLAPSED = (0.05, 400.0)


def findings_of(**readings):
    """By layer, its entropy and its largest logit in each step."""
    job = RunBuilder(monitors={"every": 1})
    (rank,) = job.ranks
    for name in readings:
        rank.add_module(name)
    for step_readings in zip(*readings.values(), strict=True):
        for name, (entropy, logit) in zip(readings, step_readings, strict=True):
            rank.monitor(name, "attention", entropy=entropy, max_logit=logit)
        rank.end_step("update")
    return job.open().findings


def test_the_first_layer_to_collapse_is_named():
    (finding,) = findings_of(
        lower=[HEALTHY, HEALTHY, COLLAPSED, COLLAPSED], upper=[HEALTHY, COLLAPSED, COLLAPSED, COLLAPSED]
    )
    assert summary(finding) == ("attention_collapse", "warning", 1, [0])
    assert (finding.where, finding.source) == ("upper", "model.py:1")
    assert finding.evidence == {"entropy": 0.05, "max_logit": 400.0, "later": ["lower"]}
    assert "its entropy has fallen from 3 to 0.05 nats" in finding.message


@pytest.mark.parametrize(
    ("first", "later", "num_findings"),
    [
        (HEALTHY, HEALTHY, 0),
        (HEALTHY, (0.2, 400.0), 0),
        (HEALTHY, (0.19, 400.0), 1),
        (HEALTHY, (0.05, 149.0), 0),
        (HEALTHY, (0.05, 150.0), 1),
        ((0.4, 10.0), (0.11, 400.0), 0),
        ((0.4, 10.0), (0.09, 400.0), 1),
        (COLLAPSED, COLLAPSED, 0),
    ],
)
def test_entropy_must_be_low_and_have_fallen_and_the_logits_be_large(first, later, num_findings):
    assert len(findings_of(layer=[first, later, later])) == num_findings


def test_it_takes_two_readings_in_a_row():
    assert findings_of(layer=[HEALTHY, COLLAPSED, HEALTHY, COLLAPSED]) == []
