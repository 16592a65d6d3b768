"""Overflows on a device that clamps its values and raises a flag."""

from run_builder import RunBuilder, Tensor, summary

from probe.storage import events


def saturating(outputs, ended_by="update"):
    """A step for each output. The device raises its flag before those that reach the end of float16."""
    job = RunBuilder()
    (rank,) = job.ranks
    rank.add_module("Net", ["weight"])
    for output in outputs:
        with rank.call("module", "Net") as call:
            rank.record(call, "input", Tensor(dtype="float16"))
            if 65504 in (output.size, -(output.min or 0)):
                rank.event(events.Saturated())
            rank.record(call, "output", output)
        rank.end_step(ended_by)
    return [finding for finding in job.open().findings if finding.kind == "overflow"]


FITS = Tensor(dtype="float16")
CLAMPED = Tensor(size=65504.0, min=0.0, dtype="float16")
LOWEST = Tensor(min=-65504.0, dtype="float16")


def test_saturation_is_an_overflow_though_all_values_are_finite():
    (finding,) = saturating([FITS, CLAMPED])
    assert summary(finding) == ("overflow", "error", 1, [0])
    assert finding.where == "Net (model.py:1)"
    assert "the device raised its overflow flag there" in finding.message


def test_saturation_in_a_skipped_step_is_clean():
    assert saturating([FITS, CLAMPED], ended_by="skip") == []


def test_saturation_by_a_mask_is_clean_only_if_it_is_there_from_the_start():
    assert saturating([LOWEST, LOWEST, LOWEST]) == []
    assert [finding.step for finding in saturating([FITS, LOWEST])] == [1]
