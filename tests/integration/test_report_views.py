"""No chart misleads, and every view can be linked to and read by keyboard."""

import io
import re

import numpy as np
import pytest
import torch
from browser import plotted, ticks
from jobs import batch, column, llama, loop, rank, seeded
from PIL import Image
from playwright.sync_api import expect
from run_builder import RunBuilder, Tensor
from simulated_training import NAN, Training
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import probe

TROUBLE = "#d55e00"
HEAT = "#heat-0 .chart"
BY_NAME = "Object.fromEntries(chart.data.map(trace => [trace.name, trace]))"


@pytest.fixture(scope="module")
def overflowing():
    job = Training(num_ranks=3)
    job.train(2)
    job.step({1: {"act.output": NAN}})
    return job.open().report()


def names_with(page, mark):
    return [text.split()[0].strip("▸▾✕∇") for text in page.locator(f"li:has({mark})").all_inner_texts()]


def test_an_error_that_goes_on_is_never_drawn_as_rounding(record, show):
    def train(factor):
        model = seeded()
        model.act.forward = lambda x: x.tanh() * factor
        loop(model, 8)

    compared = probe.compare(record(lambda: train(1.05)), record(lambda: train(1)))
    with show(compared.report()) as page:
        expect(page.get_by_role("combobox").locator("option")).to_have_text([str(step) for step in range(8)])
        cause = plotted(page, "[data-over=cause]", BY_NAME)
        assert cause["difference in scale"]["y"] == pytest.approx([0.05 / 1.05] * 8, rel=0.02)
        rows = compared.table.to_pylist()
        distances = [row["distance"] for row in rows if (row["name"], row["role"]) == ("Net.act", "output")]
        assert cause["distance"]["y"] == pytest.approx(distances)
        steps = plotted(page, "[data-over=steps]", BY_NAME)
        assert steps["beyond the limit"]["x"] + steps["can't be judged"]["x"] == list(range(8))
        assert 7 in steps["can't be judged"]["x"]

        page.get_by_role("combobox").select_option("7")
        page.wait_for_url(re.compile("step=7"))
        page.reload()
        expect(page.get_by_role("combobox")).to_have_value("7")
        points = plotted(page, "[data-error=distance]", BY_NAME)
        assert "limit: rounding and inherited drift" in points
        assert any(text.startswith("output of Net.act<") for text in points["can't be judged"]["text"])
        assert all(error < 1e-3 for error in points["within rounding"]["y"])

        page.locator("[data-over=steps]").press("ArrowRight")
        expect(page.locator("[data-over=steps] + output")).to_have_text(re.compile("^step 0: .*, beyond the limit$"))
        expect(page.get_by_role("combobox")).to_have_value("0")
        page.locator("[data-error=distance]").press("ArrowRight")
        expect(page.locator("[data-error=distance] + output")).to_contain_text("of Net.fc1.weight, ranks 0, identical")


def test_a_choice_drives_the_views_below_and_survives_a_reload(overflowing, show):
    with show(overflowing) as page:
        page.get_by_label("Show").select_option("activation")
        page.locator(HEAT).press("ArrowLeft")
        page.locator(HEAT).press("ArrowDown")
        page.get_by_role("treeitem", name="fc2").click()
        page.get_by_role("button", name="Dark").click()
        page.wait_for_url(re.compile("theme=dark"))
        choices = page.url.partition("#")[2]
        assert set(choices.split("&")) == {"layer=activation", "rank=2", "step=1", "module=Net.fc2", "theme=dark"}
    with show(overflowing, choices) as page:
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(page.get_by_label("Show")).to_have_value("activation")
        expect(page.locator("#heat-0 output")).to_contain_text("rank 2, step 1:")
        expect(page.locator(".chosen")).to_have_text("Net.fc2")
        expect(page.locator("#modules-0 output").first).to_contain_text("rank 2, step 1:")
        curve = "#modules-0 .chart"
        assert plotted(page, curve, "chart.data.filter(trace => trace.line?.width === 3)[0].name") == "rank 2"
        assert plotted(page, curve, "chart.layout.shapes.find(shape => shape.name === 'chosen').x0") == 1
        assert not names_with(page, ".bad")

        page.get_by_role("link", name="Show in the charts").click()
        expect(page.locator("#heat-0 output")).to_contain_text("rank 1, step 2:")
        expect(page.locator(".chosen")).to_have_text("Net.act")


def test_an_address_that_was_cut_or_edited_still_shows_a_page(overflowing, show):
    with show(overflowing, "rank=x&step=99&layer=constructor&module=%3Cb%3E&theme=&at=%22&metric=") as page:
        expect(page.get_by_label("Show")).to_have_value("non_finite")
        expect(page.locator(".chosen")).to_have_text("Net")
        expect(page.locator("#modules-0 output").first).to_have_text("step 99: not recorded")
        page.locator(HEAT).press("ArrowUp")
        expect(page.locator("#heat-0 output")).to_contain_text("rank 0, step 2:")


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_nans_stages_go_on_to_the_other_ranks_and_its_origin_is_marked(record_ranks, show, culprit):
    def train():
        layers = [layer for _ in range(120) for layer in (nn.Linear(8, 8), nn.Tanh())]
        model = seeded(lambda: nn.Sequential(*layers))

        def spoil(step):
            if (step, rank()) == (1, culprit):
                model[3].forward = lambda x: (x - 9).log()

        loop(DistributedDataParallel(model), 2, before=spoil, data=batch)

    run = record_ranks(train, 2)
    with show(run.report()) as page:
        stages = page.locator(".stages tbody tr")
        names = ["forward", "loss", "backward", "collective", "gradients", "update", "other ranks"]
        expect(stages.locator("td:first-child")).to_have_text(names)
        expect(stages.nth(3)).to_contain_text("all_reduce #")
        expect(stages.last.locator("td").nth(2)).to_have_text(str(1 - culprit))

        length = run.findings[0].evidence["path_length"]
        page.get_by_text(f"The {length} tensors on one path").click()
        expect(page.locator(".path tbody tr")).to_have_count(200)
        expect(page.locator(".gap")).to_have_text(f"{length - 200} tensors between these two tables are left out.")

        replay = dict(zip(*(page.locator(f".replay {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
        assert (replay["Operator"], replay["Module"], replay["Cause"]) == ("aten.log", "Sequential.3", "data or code")
        assert replay["Source"].startswith("test_report_views.py:")
        assert replay["Batch"] == f"run.batch(rank={culprit}, step=1)"

        assert names_with(page, ".origin") == ["3"]
        assert names_with(page, ".gradient")[:3] == ["0", "1", "2"]
        assert names_with(page, ".bad")[:3] == ["Sequential", "3", "4"]


def test_a_replay_shows_its_samples_and_the_map_the_steps_in_detail(record, show):
    def train():
        model = seeded()
        model.act.forward = lambda x: (x + 100).log()
        loop(model, 8, data=lambda step: batch(step).index_fill(0, torch.tensor(4), 1e6 * (step == 4)))

    run = record(train, level="auto")
    with show(run.report()) as page:
        expect(page.locator(".replay")).to_contain_text("Samples4 of microbatch 0")
        bars = plotted(page, HEAT, "chart.layout.shapes.filter(shape => shape.name === 'in detail')")
        detailed = column(run, "SELECT step FROM coverage WHERE list_contains(signals, 'modules') ORDER BY step")
        assert [round(bar["x0"]) for bar in bars] == detailed and 0 < len(detailed) < 8


def test_each_output_has_its_own_curve_and_microbatches_are_told_of(record, show):
    def train():
        model = llama()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            for tokens in torch.randint(64, (2, 2, 8)):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    run = record(train)
    with show(run.report()) as page:
        for title, value, slot in (("largest magnitude", "greatest(max, -min)", "logits"), ("norm", "norm", "loss")):
            figure = page.locator("#modules-0 figure", has=page.get_by_text(f"output {slot}: {title}", exact=True))
            expect(figure.locator(".merged")).to_contain_text("microbatches")
            expect(figure.locator(".point").first).to_be_attached()
            where = f"name = 'LlamaForCausalLM' AND role = 'output' AND slot = '{slot}'"
            expected = column(run, f"SELECT max({value}) FROM records WHERE {where} GROUP BY step ORDER BY step")
            assert figure.locator(".chart").evaluate(f"chart => {BY_NAME}['rank 0'].y") == pytest.approx(expected)


def test_the_gradient_norm_says_whether_it_is_reduced(overflowing, show):
    with show(overflowing, "rank=0&step=2") as page:
        norms = page.locator(".cell div", has_text="Gradient norm")
        expect(norms).to_have_text([re.compile("at the update.*not finite$"), re.compile(r"before the reduction.*\d$")])


def test_a_curve_that_hardly_moves_is_no_staircase(show):
    job = RunBuilder()
    (own,) = job.ranks
    slow = 1 + 3e-6 * np.arange(50)
    for value in slow:
        own.log(slow=value, flat=1 + (value - 1) / 1000, bad=float("nan"))
        own.end_step()
    with show(job.open().report()) as page:
        charts = [f"#scalars-0 figure:nth-child({number}) .chart" for number in (1, 2, 3)]
        assert len(set(plotted(page, charts[0], "chart.data[0].y"))) == 50
        low, high = plotted(page, charts[1], "chart._fullLayout.yaxis.range")
        assert high - low > 500 * np.finfo(np.float32).eps
        assert None not in plotted(page, charts[2], f"{BY_NAME}['not finite'].y")
        page.get_by_label("Search the logged values").fill("FLA")
        expect(page.locator("#scalars-0 h3")).to_have_text(["flat"])


def test_the_colour_bar_has_no_zero_and_a_small_share_reads_as_it_is(show):
    job = RunBuilder(3)
    for own, num_bad in zip(job.ranks, (0, 3, 10), strict=True):
        with own.call("module", "Net") as call:
            for number in range(20):
                own.record(call, "input", Tensor(num_nan=int(number < num_bad)))
        own.end_step()
    with show(job.open().report(), "layer=non_finite") as page:
        assert plotted(page, HEAT, "chart.data[0].z") == [[None], [pytest.approx(0.15)], [0.5]]
        assert ticks(page, HEAT) == ["15%", "32.5%", "50%"]
        assert plotted(page, HEAT, "chart.data[2].z") == [[1], [None], [None]]
        expect(page.locator("#heat-0 .legend")).to_contain_text("Grey: 0%.")


def test_only_a_culprit_has_the_colour_of_trouble(overflowing, show):
    colours = "chart.data.filter(trace => /^rank/.test(trace.name)).map(trace => [trace.name, trace.line.color])"
    job = Training(num_ranks=8)
    job.train(2)
    with show(job.open().report()) as page:
        healthy = dict(plotted(page, "#modules-0 .chart", colours))
        assert len(set(healthy.values())) == 8 and TROUBLE not in healthy.values()
    with show(overflowing) as page:
        assert [name for name, colour in plotted(page, "#modules-0 .chart", colours) if colour == TROUBLE] == ["rank 1"]


def test_search_results_show_their_match_and_are_chosen_by_keyboard(show):
    job = RunBuilder()
    (own,) = job.ranks
    names = [f"T5ForConditionalGeneration.decoder.block.{block}.layer.1.EncDecAttention.q" for block in range(3)]
    for step in range(3):
        for name in names:
            own.forward(name, Tensor(), Tensor(size=1.0 + step))
        own.end_step()
    run = job.open()
    with show(run.report()) as page:
        search = page.get_by_label("Search the modules")
        search.fill("encdecattention.q")
        expect(page.get_by_role("treeitem")).to_have_text(names)
        edge = page.locator(".tree").evaluate("list => list.getBoundingClientRect().right")
        ends = page.locator(".tree mark").evaluate_all("marks => marks.map(own => own.getBoundingClientRect().right)")
        assert ends and max(ends) <= edge

        for key, index in (("Enter", 0), ("ArrowDown", 1), ("ArrowDown", 2), ("ArrowUp", 1)):
            search.press(key)
            expect(page.locator(".chosen")).to_have_text(names[index])
        expect(search).to_be_focused()

        largest = column(run, "SELECT DISTINCT greatest(max, -min) FROM records WHERE role = 'output' ORDER BY 1")
        for key, step in (("ArrowRight", 0), ("ArrowRight", 1), ("ArrowRight", 2), ("ArrowLeft", 1)):
            page.locator("#modules-0 .chart").first.press(key)
            expect(page.locator("#modules-0 output").first).to_have_text(f"rank 0, step {step}: {largest[step]:g}")


def test_a_chart_that_is_downloaded_in_dark_mode_has_its_background(overflowing, show):
    with show(overflowing, "theme=dark") as page:
        plotted(page, HEAT, "0")
        page.locator(HEAT).hover()
        with page.expect_download() as download:
            page.locator(f"{HEAT} .modebar-btn").last.click()
        picture = Image.open(io.BytesIO(download.value.path().read_bytes())).convert("RGBA")
    assert picture.getpixel((0, 0)) == (0x14, 0x17, 0x1B, 255) and picture.getextrema()[3] == (255, 255)
