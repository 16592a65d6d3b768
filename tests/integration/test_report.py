"""Each kind of page, in Chromium and once in Firefox."""

import re
import threading

import firefox
import pytest
import torch
import torch.distributed as dist
from browser import plotted
from forked import started_ranks
from jobs import Net, batch, column, loop, rank, rows, seeded
from msprobe_dumps import ending_in, write
from playwright.sync_api import expect
from simulated_training import NAN, Training
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from weight_logs import RlJob

import probe

NASTY = "</script><b>%{x}<img src=x onerror=alert(1)>"


def in_ddp(fault):
    def train():
        model = seeded()
        loop(DistributedDataParallel(model), 5, before=lambda step: (step, rank()) == (2, 1) and fault(model))

    return train


def test_an_overflow_is_explored_by_mouse_and_keyboard(record_ranks, show, monkeypatch, request):
    monkeypatch.chdir(request.path.parent)
    run = record_ranks(in_ddp(lambda model: setattr(model.act, "forward", lambda x: x.log())), 3, level="op")
    assert run.report() == run.path / "report.html" and str(run).endswith(f"report: {run.path}/report.html")
    with show(run.path / "report.html") as page:
        expect(page.locator("h1")).to_contain_text("overflow at step 2: a NaN first appeared on rank 1 in aten.log")
        expect(page.locator(".source .here")).to_contain_text("lambda x: x.log()")
        expect(page.locator(".advice")).to_contain_text("inside its domain")
        expect(page.locator(".stages tbody tr").first).to_contain_text("aten.log")
        shares = plotted(page, "#heat-0 .chart", "chart.data[0].z")
        assert [row[1] for row in shares] == [None] * 3 and shares[1][2] > shares[0][2] == shares[2][2] > 0

        output = page.locator("#heat-0 output")
        expect(output).to_contain_text("rank 1, step 2:")
        page.locator("#heat-0 .chart").press("ArrowLeft")
        expect(output).to_have_text("rank 1, step 1: 0%")
        page.get_by_label("Show").select_option("loss")
        page.locator("#heat-0 .nsewdrag").click(position={"x": 5, "y": 5})
        expect(output).to_contain_text("rank 0, step 0:")
        loss = run.sql("SELECT mean FROM records WHERE (role, rank, step) = ('loss', 0, 0)")["mean"][0].as_py()
        assert float(output.inner_text().split()[-1]) == pytest.approx(loss, rel=1e-3)

        expect(page.locator(".chosen")).to_have_text("Net.act")
        page.get_by_role("treeitem", selected=True).press("ArrowDown")
        expect(page.locator(".chosen")).to_have_text("Net.fc2")
        page.get_by_role("searchbox").fill("fc1 weight")
        page.get_by_role("treeitem").click()
        expect(page.locator(".curves h3").first).to_have_text("value before the update: norm")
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
        assert plotted(page, "#heat-0 .chart", "chart.data[0].z[1].slice(0, 5)") == [None, None, 1, 1, 1]
        assert plotted(page, "#heat-0 .chart", "chart.data[2].z[0].slice(0, 5)") == [1] * 5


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
        page.get_by_text("The stack of rank 1", exact=True).click()
        expect(page.locator("details details[open] pre")).to_contain_text("in <lambda>")
        expect(page.get_by_text("The stack of ranks 0, 2", exact=True)).to_be_visible()
        expect(page.locator("#heat-0 .legend")).to_contain_text("has not completed")


@pytest.mark.slow
def test_a_hang_under_attach_that_times_out_shows_its_errors_and_stacks(tmp_path, show):
    train = in_ddp(lambda model: dist.recv(torch.ones(1), 0))
    with started_ranks(train, 3, tmp_path, timeout_s=8) as (processes, _):
        for process in processes:
            process.join()
    with show(probe.open(tmp_path).report()) as page:
        expect(page.locator("h1")).to_contain_text("hang at step 2: deadlock")
        expect(page.locator(".error-text")).to_have_text(
            [re.compile("^ranks 0, 2: Runtime"), re.compile("^rank 1: Run")]
        )
        expect(page.locator("article").first).to_contain_text("Timed out")
        page.get_by_text("The stack of rank 1 at the end").click()
        expect(page.locator("details details[open] pre")).to_contain_text("dist.recv(torch.ones(1), 0)")


@pytest.mark.slow
def test_a_hang_under_launch_shows_the_stack_of_the_rank_that_is_stuck(cluster, tmp_path, show):
    def train():
        def load_batch():
            threading.Event().wait()

        if dist.get_rank() == 1:
            load_batch()
        dist.barrier()

    with pytest.raises(probe.LaunchError):
        probe.ray.launch(train, num_ranks=2, output=tmp_path, hang_timeout=3)
    with show(tmp_path / "report.html") as page:
        expect(page.locator("h1")).to_contain_text("rank 1 is stuck outside any collective")
        assert "rank 1: at fault" in plotted(page, "[data-waits]", "chart.data[0].text")[1]
        page.get_by_text("The stack of rank 1", exact=True).click()
        expect(page.locator("details details[open] pre")).to_contain_text("in load_batch")


def test_a_silent_error_is_no_all_clear_and_leads_to_its_parameter(record, show):
    def train():
        model = seeded()
        loop(model, 40, optimizer=torch.optim.SGD(model.fc1.parameters(), lr=0.05))

    with show(record(train, level="auto").report()) as page:
        expect(page.locator("h1.warned")).to_contain_text("warning")
        expect(page.locator("article .advice").first).to_contain_text("--silence untrained")
        expect(page.get_by_role("region", name="Parameters").first).to_contain_text("Net.fc2.weight")
        expect(page.get_by_role("treeitem").filter(has=page.locator(".origin"))).to_contain_text("finding")
        expect(page.locator(".chosen")).to_contain_text("Net.fc2")


def test_the_attempts_before_a_restart(tmp_path, show):
    with pytest.raises(ValueError), probe.attach(tmp_path, live=False):
        loop(before=lambda step: step == 2 and int("x"))
    with probe.attach(tmp_path, live=False):
        loop(num_steps=5)
    run = probe.open(tmp_path)
    with show(run.report()) as page:
        own, earlier = (row.locator("td").all_inner_texts() for row in page.locator("#attempts tbody tr").all())
    assert own[:4] == ["1 (this page)", "1", "1", str(*column(run, "SELECT max(step) FROM steps"))]
    assert (own[5:], earlier[0], earlier[5]) == (["1 returned", ""], "0", "1 raised")
    assert "crash at step 2: rank 0 raised ValueError" in earlier[6]


def test_weight_versions_show_the_worker_that_fell_behind(show):
    job = RlJob()
    good, stale = job.worker(), job.worker(actor=NASTY)
    for number, weights in enumerate(job.iterations(5)):
        good.use(weights)
        stale.use(job.history[2] if number == 3 else weights)
    run = job.open()
    with show(run.report()) as page:
        traces = plotted(page, "[data-column=lag]", "chart.data.map(trace => [plain(trace.name), trace.y])")
        assert traces[0][1] == [0, 0, 0, 1, 0] and NASTY in traces[0][0] and traces[1][1] == [0] * 5
        versions = plotted(page, "[data-column=version]", "chart.data[1].y")
        assert versions == column(run, f"SELECT version FROM weight_versions WHERE worker LIKE '%pid {stale.pid} %'")
        page.locator("[data-column=lag]").press("ArrowRight")
        expect(page.locator("[data-column=lag] + output")).to_contain_text("version 0, 0 behind")
        shown = [row.locator("td").all_inner_texts() for row in page.locator("#weights tbody tr").all()]
        assert not page.locator("img").count()
    query = "SELECT worker, count(*), max(version), max(lag), count_if(is_flawed) FROM weight_versions GROUP BY ALL"
    assert sorted((row[0], *map(int, row[3:])) for row in shown) == sorted(rows(run, query))


def test_each_world_has_its_own_charts_and_choices(show, request, tmp_path):
    run = probe.open(request.config.rootpath / "tests/fixtures/format-2-auto")
    with show(run.report(tmp_path / "page.html"), "rank=0&step=2") as page:
        expect(page.locator("#heat-0 h2, #heat-1 h2")).to_contain_text(["world rollout", "world trainer"])
        expect(page.locator("#heat-0 output")).to_contain_text("rank 0, step 2:")
        expect(page.locator("#heat-0 .legend")).not_to_contain_text("finding")
        expect(page.locator("#heat-1 output")).to_contain_text("rank 1, step 6:")
        page.locator("#heat-1 .chart").press("ArrowUp")
        page.wait_for_url(re.compile(r"rank=0&step=2&rank\.1=0&step\.1=6"))
        expect(page.locator("article.warning a")).to_have_attribute("href", "#weights")
        assert plotted(page, "[data-column=version]", "chart.data.at(-1).y") == [3]


def test_of_more_than_64_ranks_the_odd_one_can_be_found_and_chosen(show):
    job = Training(num_ranks=70, ddp=False)
    job.step()
    job.step({67: {"act.output": {"size": 50.0}}})
    with show(job.open().report(), "layer=activation&rank=66&step=1&module=Net.act") as page:
        expect(page.locator("#heat-0 output")).to_have_text(re.compile(r"^ranks 66-67, step 1: [\d.]+ on rank 67$"))
        assert len(plotted(page, "#heat-0 .chart", "chart.data[0].z")) <= 64
        page.locator("#heat-0 .chart").press("ArrowRight")
        page.wait_for_url(re.compile("rank=67"))
        curve = page.locator("#modules-0 output").first
        expect(curve).to_have_text(re.compile(r"^rank 67 has no line of its own.* on rank 67$"))


@pytest.mark.slow
def test_the_page_works_in_firefox():
    job = Training(num_ranks=2)
    job.train(2)
    job.step({1: {"fc1.output": NAN}})
    with firefox.opened(job.open().report()) as page:
        page.until("document.querySelector('#heat-0 .heatmaplayer image')")
        assert page.until("document.querySelector('h1').textContent").startswith("overflow at step 2")
        page.until("document.querySelector('#heat-0 .chart').focus() || true")
        page.press(firefox.ARROW_LEFT)
        assert page.until("location.hash") == "#rank=1&step=1"
        page.reload()
        assert page.until("document.querySelector('#heat-0 output')?.textContent") == "rank 1, step 1: 0%"
        assert page.until("document.querySelector('#heat-0 .chart').role") == "application"
        page.until(
            "document.querySelector('#modules-0').scrollIntoView() || document.querySelector('#modules-0 .point')"
        )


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
        page.get_by_role("combobox").select_option(label="2")
        expect(page.locator("[data-error=scale] .annotation-text")).to_have_count(0)
    for shown in (run._repr_html_(), compared._repr_html_()):
        assert "&lt;/script&gt;&lt;b&gt;" in shown and "<script" not in shown and "<img" not in shown


def test_a_crash_with_no_step_shows_its_traceback(record, show):
    with show(record(lambda: int("<i>"), raises=ValueError).report()) as page:
        expect(page.locator("article details pre")).to_contain_text(
            "ValueError: invalid literal for int() with base 10: '<i>'"
        )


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
