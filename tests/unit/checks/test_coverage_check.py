"""What was not recorded is said aloud."""

import pytest
from run_builder import RunBuilder, only_finding, summary

import probe
from probe.storage import events


def three_steps(**config):
    job = RunBuilder(2, **config)
    for rank in job.ranks:
        rank.add_module("Net")
        for _ in range(3):
            rank.collective("all_reduce")
            rank.end_step()
    return job


def test_a_whole_run_is_clean():
    assert three_steps().open().findings == []


def test_a_rank_that_left_no_files():
    job = three_steps()
    del job.ranks[1]
    finding = only_finding(job)
    assert (*summary(finding), finding.where) == ("missing_records", "warning", None, [1], "ranks")
    assert "nothing was recorded" in finding.message


def test_a_job_that_did_nothing():
    finding = only_finding(RunBuilder(2))
    assert (*summary(finding), finding.where) == ("missing_records", "warning", None, [0, 1], "job")
    assert "called no module, optimizer or collective" in finding.message


@pytest.mark.parametrize(
    ("event", "where", "phrase"),
    [
        (events.Gap("the disk was full", 10), "journal", "the disk was full"),
        (events.NotRecorded("gradients", "a hook failed"), "gradients", "a hook failed"),
    ],
)
def test_a_loss_on_several_ranks_is_one_warning_from_its_first_step(event, where, phrase):
    job = three_steps()
    job.ranks[0].end_step()
    for rank in job.ranks:
        rank.event(event)
    finding = only_finding(job)
    assert (*summary(finding), finding.where) == ("missing_records", "warning", 3, [0, 1], where)
    assert f"on ranks 0-1 from step 3: {phrase}" in finding.message


@pytest.mark.parametrize(("lost_collectives", "kinds"), [(True, []), (False, ["hang"])])
def test_a_rank_that_lost_collectives_is_not_blamed_for_a_hang(lost_collectives, kinds):
    job = three_steps()
    job.ranks[0].stall(job.ranks[0].issue("all_reduce"))
    job.ranks[1].event(events.Gap("the disk was full", lost_collectives=lost_collectives))
    assert [finding.kind for finding in job.open().findings] == [*kinds, "missing_records"]


def test_a_damaged_file_is_named():
    folder = three_steps().write()
    (path,) = folder.glob("completions/*/*/rank=1/*.parquet")
    path.write_bytes(b"no Parquet")
    (finding,) = probe.open(folder).findings
    assert (*summary(finding), finding.where) == ("missing_records", "warning", None, [1], "files")
    assert f"{path} can't be read" in finding.message


@pytest.mark.parametrize(
    ("config", "severity", "ranks", "phrase"),
    [
        ({"steps": "1"}, "info", [0, 1], "values were read only in steps 1"),
        ({"steps": "100"}, "warning", [0, 1], "selects none of the steps that ran"),
        ({"ranks": "0"}, "info", [1], "only collectives were followed"),
        ({"task": "structure"}, "info", [0, 1], "no values were read"),
        ({"keep_steps": 2}, "info", [0, 1], "stores values only of the first and last steps"),
    ],
)
def test_options_that_leave_values_out(config, severity, ranks, phrase):
    finding = only_finding(three_steps(**config))
    assert summary(finding) == ("missing_records", severity, None, ranks)
    assert [finding.where] == list(config)
    assert phrase in finding.message


def test_keep_steps_that_dropped_nothing_is_clean():
    assert three_steps(keep_steps=3).open().findings == []


def test_a_pattern_is_unmatched_only_if_it_fits_no_rank():
    job = three_steps()
    job.ranks[0].event(events.UnmatchedPatterns({"include": ["haed", "stage1"]}))
    job.ranks[1].event(events.UnmatchedPatterns({"include": ["haed", "stage0"]}))
    finding = only_finding(job)
    assert (*summary(finding), finding.where) == ("unmatched_pattern", "warning", None, [0, 1], "include")
    assert "the pattern 'haed' in include matched nothing" in finding.message
