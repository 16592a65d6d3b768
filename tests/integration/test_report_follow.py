"""`probe report --follow`."""

import re
import subprocess
import time

import pytest
from browser import plotted
from commands import PROBE, command
from jobs import batch, loop, seeded
from playwright.sync_api import expect
from simulated_training import NAN, Training

import probe
from probe import _fresh_page
from probe.report.page import pages


@pytest.mark.slow
def test_an_open_page_shows_a_fault_while_the_job_runs_and_stops_reloading_at_its_end(tmp_path, show):
    args = [*PROBE, "report", "--follow", tmp_path / "run"]
    path = tmp_path / "run/report.html"
    with subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        assert "following the job" in follower.stderr.readline()
        with probe.attach(tmp_path / "run", live=False):
            model = loop(seeded())
            assert f"the page is {path}" in follower.stderr.readline()
            with show(path, "theme=dark") as page:
                expect(page.locator("h1")).to_contain_text("the job is still running")
                loop(model, 2, data=lambda step: batch(step) / 0)
                expect(page.locator("h1")).to_contain_text("overflow at step 3", timeout=60_000)
                expect(page.locator("#refresh")).to_contain_text("This page reloads")
                expect(page.locator("html")).to_have_attribute("data-theme", "dark")
                page.get_by_role("button", name="Pause").click()
                page.wait_for_url(re.compile("paused=yes"))
        out, _ = follower.communicate()
    assert follower.returncode == 1 and out.startswith("overflow at step 3") and out.endswith(f"report: {path}\n")
    with show(path) as page:
        expect(page.locator("#refresh")).to_be_hidden()
        assert len(plotted(page, "#heat-0 .chart", "chart.data[0].z[0]")) >= 5


def test_a_new_finding_is_written_at_once_and_the_charts_wait_their_turn(tmp_path, monkeypatch):
    draws = []
    draw = pages.draw
    monkeypatch.setattr(pages, "draw", lambda *args: draws.append(args) or draw(*args))
    monkeypatch.setattr(_fresh_page, "MIN_PAUSE_S", 1000)
    job = Training()
    job.train(2)
    path = tmp_path / "page.html"
    fresh = _fresh_page.FreshPage(path)
    fresh.update(job.open()._stored, [])
    path.unlink()
    fresh.update(job.open()._stored, [])
    assert not path.exists()
    job.step({0: {"fc1.output": NAN}})
    run = job.open()
    fresh.update(run._stored, run.findings)
    assert "overflow at step 2" in path.read_text() and 'id="heat-0"' in path.read_text() and len(draws) == 1


def test_a_page_that_has_lost_its_writer_says_so(tmp_path, show):
    job = Training()
    job.train(2)
    then_s = time.time() - 3600
    path = tmp_path / "page.html"
    path.write_text(
        pages.of_drawn(job.open()._stored, [], pages.Drawn({}), pages.Refresh(then_s, then_s, then_s + 600))
    )
    with show(path) as page:
        expect(page.locator("#refresh")).to_contain_text("no longer kept fresh")
        expect(page.get_by_role("button", name="Pause")).to_be_hidden()


@pytest.mark.parametrize(
    ("args", "message"),
    [(["other", "--follow"], "--follow is for one running job"), (["--wait", "3"], "Give --follow too")],
)
def test_flags_that_do_not_go_with_following(args, message):
    done = command("report", "run", *args)
    assert done.returncode == 2 and message in done.stderr
