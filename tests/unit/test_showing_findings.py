"""Every output shows any finding, since a user's check may fill its fields with anything."""

import html
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_training import NAN, OTHER_BITS, Training

from probe import Finding, _export
from probe.report import evidence, text
from probe.report.page import packing, pages, verdict

KINDS = ["mine", "", "overflow", "divergence", "hang", "crash", "missing_records"]
KEYS = [*evidence.Known.model_fields, "world", "mine"]
NESTED_KEYS = ["ranks", "in", "for", "source", "frames", "step", "relative_distance", "headline", "evidence", "kind"]
MISSHAPEN = ["<b>text", 7, 10**400, True, {"a": 1}, [None], [{"ranks": "all"}], [[1]], float("nan")]

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS + NESTED_KEYS), inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def job():
    job = Training(num_ranks=2)
    for rank in job.ranks:
        rank.log(reward=1.0)
    job.train(2)
    return job


@pytest.fixture(scope="module")
def stored_run(job):
    return job.open()._stored


def test_every_output_takes_misshapen_evidence(job, tmp_path):
    run = job.open()
    run.findings = [
        Finding.create(kind, "error", f"headline {number}", evidence=dict.fromkeys(KEYS, value))
        for kind in KINDS
        for number, value in enumerate(MISSHAPEN)
    ]
    page = run.report(tmp_path / "page.html").read_text()
    assert 'id="heat-0"' in page and "could not be drawn" not in page
    for shown in (page, run._repr_html_()):
        assert shown.count("<article") == len(run.findings) and "<b>text" not in shown
        assert '<td>waits</td><td class="value"><code>[{"ranks": "all"}]</code>' in html.unescape(shown)
    assert str(run).splitlines()[:-2] == [finding.headline for finding in run.findings]
    assert text.failure(run.findings, "verdict") == "verdict"
    assert len(json.loads(text.as_json(run.findings))["findings"]) == len(run.findings)

    row = run.sql("SELECT step, ranks, evidence->>'waits' AS waits FROM findings LIMIT 1").to_pylist()
    assert row == [{"step": None, "ranks": [], "waits": "<b>text"}]
    _export.to_perfetto(run, tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(_export.to_tensorboard(run, tmp_path / "board")) == 2


@settings(max_examples=30)
@given(kind=st.sampled_from(KINDS), values=st.dictionaries(st.sampled_from(KEYS), json_values, max_size=4))
def test_any_json_is_either_drawn_or_shown_as_text(stored_run, kind, values):
    finding = Finding.create(kind, "error", "the headline", ranks=[0], evidence=values)
    (card,) = verdict.cards([finding])
    assert card.evidence.known.model_fields_set | card.evidence.other.keys() == values.keys()
    assert packing.pack(verdict.chart_data(card))
    assert "the headline" in pages.run_in_notebook(stored_run, [finding])
    assert text.failure([finding], "verdict").startswith("verdict")


def test_a_card_is_made_from_the_parts_and_not_from_the_message():
    finding = Finding.create("mine", "warning", "first", details=["try: this is a detail"], advice="this is advice")
    (card,) = verdict.cards([finding])
    assert (card.headline, card.details, card.advice) == ("first", ["try: this is a detail"], "this is advice")


def test_the_evidence_of_built_in_checks_is_drawn():
    overflowing = Training(num_ranks=2)
    overflowing.train(1)
    overflowing.step({1: {"fc1.output": NAN}})
    known = evidence.parse(overflowing.open().findings[0].evidence).known
    assert (known.path[0].name, known.inputs[0].role, known.damage_step) == ("Net.fc1", "input", 1)

    diverging = Training(num_ranks=3)
    diverging.train(1)
    diverging.train(2, {1: {"fc1.updated": OTHER_BITS}})
    known = evidence.parse(diverging.open().findings[0].evidence).known
    assert known.replicas[0].versions == [[0, 2], [1]] and known.distances


def test_a_crash_that_followed_an_overflow_is_shown_under_it(stored_run):
    crash = {"kind": "crash", "ranks": [1], "headline": "rank 1 raised", "evidence": {"traceback": "the traceback"}}
    overflow = Finding.create("overflow", "error", "a NaN", evidence={"consequences": [crash]})
    assert text.failure([overflow], "verdict") == "verdict\n\nOn rank 1:\nthe traceback"
    shown = pages.run_in_notebook(stored_run, [overflow])
    assert "<summary>Then: rank 1 raised</summary>" in shown and '<pre tabindex="0">the traceback</pre>' in shown
