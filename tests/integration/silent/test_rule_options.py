"""What a warning says, and how it is silenced or made an error."""

import pytest
from commands import command
from jobs import seeded
from silent_jobs import adam, loss_of

import probe


def never_clears():
    model = seeded()
    optimizer = adam(model)
    for step in range(4):
        loss_of(model, step).backward()
        optimizer.step()


def severities(run):
    return [finding.severity for finding in run.findings]


def test_a_warning_says_what_was_seen_why_the_fix_and_how_to_silence_it(record):
    run = record(never_clears)
    (finding,) = run.findings
    assert run.ok and str(run).startswith("1 warning and no error in 1 rank\nwarning: gradients are not cleared")
    assert "Net.fc1.weight" in finding.details[0] and "test_rule_options.py" in finding.details[0]
    assert "momentum" in finding.details[1]
    assert "zero_grad" in finding.advice and 'silence="gradient_not_cleared"' in finding.advice


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"silence": "gradient_not_cleared"}, []),
        ({"silence": "all"}, []),
        ({"silence": ["tie_lost", "gradient_not_cleared:fc*"]}, []),
        ({"silence": "gradient_not_cleared:fc1"}, ["warning"]),
        ({"silence": "tie_lost"}, ["warning"]),
        ({"as_errors": "Gradient_Not_Cleared"}, ["error"]),
        ({"as_errors": "all", "silence": "gradient_not_cleared"}, []),
    ],
)
def test_options_when_recording_and_when_opening(record, options, expected):
    assert severities(record(never_clears, **options)) == expected
    run = probe.open(record(never_clears).path, **options)
    assert severities(run) == expected and run.ok == (expected != ["error"])


def test_the_options_of_a_check_win_over_those_of_the_job(record):
    path = record(never_clears, silence="all").path
    assert command("check", path).returncode == 0
    assert command("check", path, "--as-errors", "gradient_not_cleared").returncode == 1


def test_an_unknown_rule_is_refused(record):
    with pytest.raises(probe.ProbeError, match=r"^silence can't be 'tie_lots'.* Did you mean 'tie_lost'\?$"):
        record(never_clears, silence="tie_lots")
