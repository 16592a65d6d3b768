"""The page, in Chromium."""

import contextlib
import re

import browser
import pytest
import torch
import torch.distributed as dist
from jobs import Net, batch, loop, rank, seeded
from msprobe_dumps import ending_in, write
from playwright.sync_api import expect
from simulated_training import Training
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import probe

NASTY = "</script><b>%{x}<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def show():
    """Opens a page, and fails at any console error or request. One tab serves all: a new one takes seconds."""

    @contextlib.contextmanager
    def show(path, color_scheme="light"):
        problems.clear()
        requests.clear()
        address = path.absolute().as_uri()
        tab.emulate_media(color_scheme=color_scheme)
        tab.goto(address)
        try:
            tab.wait_for_selector("html[data-ready]")
            yield tab
        finally:
            assert not problems and requests == [address], (problems, requests)

    def on_console(message):
        if message.type in ("error", "warning"):
            problems.append(message.text)

    problems = []
    requests = []
    with browser.chromium() as chromium, chromium.new_page(viewport={"width": 1280, "height": 3000}) as tab:
        tab.set_default_timeout(20_000)
        tab.on("console", on_console)
        tab.on("pageerror", lambda error: problems.append(error.stack))
        tab.on("request", lambda request: requests.append(request.url))
        yield show


def in_ddp(fault):
    def train():
        model = seeded()
        loop(DistributedDataParallel(model), 5, before=lambda step: (step, rank()) == (2, 1) and fault(model))

    return train


def plotted(page, selector, expression):
    page.wait_for_function("selector => document.querySelector(selector).data", arg=selector)
    return page.locator(selector).first.evaluate(f"chart => {expression}")


def test_an_overflow_is_explored_by_mouse_and_keyboard(record_ranks, show, monkeypatch, request):
    monkeypatch.chdir(request.path.parent)
    run = record_ranks(in_ddp(lambda model: setattr(model.act, "forward", lambda x: x.log())), 3, level="op")
    assert run.report() == run.path / "report.html" and str(run).endswith(f"report: {run.path}/report.html")
    with show(run.path / "report.html") as page:
        expect(page.locator("h1")).to_contain_text("overflow at step 2: a NaN first appeared on rank 1 in aten.log")
        expect(page.locator(".source .here")).to_contain_text("lambda x: x.log()")
        expect(page.locator(".advice")).to_contain_text("inside its domain")
        expect(page.locator(".path tbody tr").first).to_contain_text("aten.log")
        shares = plotted(page, "#heat-0 .chart", "chart.data[0].z")
        assert [row[1] for row in shares] == [0, 0, 0] and shares[1][2] > shares[0][2] == shares[2][2] > 0

        page.locator("#heat-0 .chart").press("ArrowDown")
        expect(page.locator("output")).to_contain_text("rank 1, step 2:")
        page.locator("#heat-0 .chart").press("ArrowLeft")
        expect(page.locator("output")).to_have_text("rank 1, step 1: 0")
        page.get_by_label("Show").select_option("loss")
        page.locator("#heat-0 .nsewdrag").click(position={"x": 5, "y": 5})
        expect(page.locator("output")).to_contain_text("rank 0, step 0:")
        loss = run.sql("SELECT mean FROM records WHERE (role, rank, step) = ('loss', 0, 0)")["mean"][0].as_py()
        assert float(page.locator("output").inner_text().split()[-1]) == pytest.approx(loss, rel=1e-3)

        expect(page.locator(".chosen")).to_have_text("Net.act")
        page.get_by_role("treeitem", selected=True).press("ArrowDown")
        expect(page.locator(".chosen")).to_have_text("Net.fc2")
        page.get_by_role("searchbox").fill("fc1 weight")
        page.get_by_role("treeitem").click()
        expect(page.locator(".curves h3").first).to_have_text("value: norm")
        lines = plotted(page, ".curves .chart", "chart.data.map(trace => [trace.name, trace.y[0]])")
        assert dict(lines)["rank 1"] == pytest.approx(seeded().fc1.weight.norm().item(), rel=1e-4)

        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.get_by_role("button", name="Dark").press("Enter")
        expect(page.locator("body")).not_to_have_css("background-color", light)


@pytest.mark.slow
def test_a_divergence_shows_who_agrees(record_ranks, show):
    run = record_ranks(in_ddp(lambda model: model.fc2.weight.data.mul_(1.01)), 3)
    with show(run.report(), color_scheme="dark") as page:
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(page.locator(".version")).to_have_text(["0, 2", "1"])
        assert plotted(page, "[data-distances]", "chart.data[0].x") == [2, 3, 4]
        assert plotted(page, "#heat-0 .chart", "chart.data[0].z") == [[0] * 5, [0, 0, 1, 1, 1], [0] * 5]


@pytest.mark.slow
def test_a_hang_shows_who_waits_for_whom(record_ranks, show):
    run = record_ranks(in_ddp(lambda model: dist.recv(torch.ones(1), 0)), 3, may_fail=True)
    with show(run.report()) as page:
        texts = plotted(page, "[data-waits]", "chart.data[0].text")
        assert [re.sub("<.*?>", " ", text).split()[:3] for text in texts] == [
            ["ranks", "0,", "2"],
            ["rank", "1:", "at"],
        ]
        assert plotted(page, "[data-waits]", "chart.layout.annotations.length") == 2
        page.get_by_text("The stack of rank 1").click()
        expect(page.locator("details details[open] pre")).to_contain_text("in <lambda>")
        expect(page.get_by_text("The stack of ranks 0, 2")).to_be_visible()
        expect(page.locator("#heat-0 .legend")).to_contain_text("never completed")


@pytest.mark.slow
def test_the_mesh_and_the_monitors(record_ranks, show):
    def train():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        model = parallelize_module(seeded(), mesh, {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()})
        loop(model, data=lambda step: batch(step, seed=0))

    with show(record_ranks(train, 2, monitors=1).report()) as page:
        expect(page.locator("h1")).to_have_text("no error found in 2 ranks")
        expect(page.locator(".mesh span")).to_have_text(["0", "1"])
        expect(page.get_by_role("row", name="Net.fc2.weight")).to_contain_text("Shard(1)")
        page.locator("#monitors-0 .metric").select_option("weight: update ratio")
        page.locator("#monitors-0 .name").select_option(label="Net.fc1.weight")
        assert all(0 < ratio < 0.2 for ratio in plotted(page, "#monitors-0 .chart", "chart.data[0].y"))


def test_a_name_stays_text_in_a_run_a_comparison_and_a_notebook(record, show, tmp_path):
    def train(factor):
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 8)))
        model.add_module(NASTY, Net())
        model[1].act.forward = lambda x: x.tanh() * factor
        loop(model)

    run = record(lambda: train(torch.nan))
    compared = probe.compare(record(lambda: train(1.05)), record(lambda: train(1)))
    with show(run.report(tmp_path / "new/run.html")) as page:
        expect(page.locator("h1")).to_contain_text(NASTY)
        expect(page.get_by_role("treeitem", name=NASTY)).to_be_visible()
        assert NASTY in page.title() and not page.locator("img, b:not(.advice b)").count()
    with show(compared.report()) as page:
        expect(page.locator("[data-error=scale] .annotation-text")).to_have_text(f"output of Sequential.{NASTY}.act")
        cause = plotted(page, "[data-error=scale]", "chart.data.find(trace => trace.name === 'cause')")
        limits = plotted(page, "[data-error=scale]", "chart.data[0].y")
        assert cause["y"] == [pytest.approx(0.05 / 1.05, rel=1e-3)] and limits[cause["x"][0]] < 1e-3
        page.get_by_label("Step").select_option(label="2")
        expect(page.locator("[data-error=scale] .annotation-text")).to_have_count(0)
    for shown in (run._repr_html_(), compared._repr_html_()):
        assert "&lt;/script&gt;&lt;b&gt;" in shown and "<script" not in shown and "<img" not in shown


def test_a_crash_with_no_step_shows_its_traceback(record, show):
    with show(record(lambda: int("<i>"), raises=ValueError).report()) as page:
        expect(page.locator("details pre")).to_contain_text("ValueError: invalid literal for int() with base 10: '<i>'")


@pytest.mark.slow
def test_the_findings_of_a_users_check_are_shown_whatever_they_hold(show):
    job = Training(num_ranks=2)
    job.train(2)
    run = job.open()
    misshapen = {"waits": [NASTY], "distances": [{"step": 0, "relative_distance": float("nan")}], "$floats": [0, 9]}
    run.findings = [
        probe.Finding.create("constructor", "error", NASTY, details=["why"], advice="less", step=99, ranks=[7]),
        probe.Finding.create("hang", "error", "not a real hang", step=0, evidence=misshapen),
        probe.Finding.create("", "warning", "of no step"),
    ]
    with show(run.report()) as page:
        expect(page.locator("article h1, article h2")).to_have_text([NASTY, "not a real hang", "of no step"])
        expect(page.locator(".line, .advice")).to_have_text(["why", "Try: less"])
        expect(page.locator(".value").first).to_have_text(f'["{NASTY}"]')
        assert len(plotted(page, "#heat-0 .chart", "chart.data[0].z")) == 2
        assert not page.locator("article .chart, img").count()


def test_a_dumps_page_is_never_written_into_it(tmp_path, monkeypatch):
    write(tmp_path / "dump", ending_in(1.0))
    monkeypatch.chdir(tmp_path / "dump")
    with pytest.raises(probe.ProbeError, match="never written to"):
        probe.open(".").report()
    monkeypatch.chdir(tmp_path)
    assert probe.open("dump").report().resolve() == tmp_path / "dump-report.html"


def test_only_python_files_of_the_working_directory_are_quoted(tmp_path, monkeypatch):
    from probe.report.page.verdict import cards

    (tmp_path / "job").mkdir()
    for name in ("outside.py", "job/own.py", "job/secret.txt"):
        (tmp_path / name).write_text("text\n")
    (tmp_path / "job/link.py").symlink_to("secret.txt")
    monkeypatch.chdir(tmp_path / "job")
    names = ["own.py", "../outside.py", "secret.txt", "link.py"]
    findings = [probe.Finding("crash", "error", 0, [0], "", f"{name}:1", "") for name in names]
    assert [card.code for card in cards(findings)] == [[(1, "text", True)], [], [], []]


def test_the_end_of_a_large_job_does_not_wait_for_its_charts(record):
    page = record(loop)._write_report(None, max_segments=0).read_text()
    assert "no error found" in page and "left to the command probe report" in page and 'id="heat-0"' not in page
