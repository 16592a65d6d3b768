"""The numbers on a page are those that `probe query` gives for the SQL beside them."""

import json
import math

import pytest
import torch
from commands import command
from jobs import Net, batch, rank, rows, seeded
from torch.nn.parallel import DistributedDataParallel

import probe
from probe.report.overview import sources

pytestmark = pytest.mark.slow

# As the reader gets them on hover. A chart is drawn a moment after it was asked for.
TEXTS = """async chart => {
    await redraws.get(chart)();
    const traces = chart.data.filter(trace => trace.type === 'heatmap' || /^rank/.test(trace.name));
    return traces.flatMap(trace => (trace.text ?? []).flat()).map(plain);
}"""


class TwoOutputs(Net):
    def forward(self, x):
        output = super().forward(x)
        return {"it's": output, "loss": output.square().mean()}


def train():
    model = seeded(TwoOutputs)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        for microbatch in range(2):
            inputs = batch(10 * step + microbatch) / ((step, rank()) != (3, 1))
            loss = wrapped(inputs)["loss"]
            loss.backward()
            probe.log(loss=loss, tokens=1e9 + step)
        optimizer.step()
        optimizer.zero_grad()


def shown_in(chart, names=()):
    """By rank and step."""
    values = {}
    for text in chart.evaluate(TEXTS):
        place, value = text.split(": ")
        cell = tuple(int(part.split()[1]) for part in place.split(", "))
        if value in names:
            values[cell] = names.index(value)
        elif value == "not finite":
            values[cell] = math.inf
        elif value != "not recorded":
            values[cell] = float(value.rstrip("%")) / (100 if value.endswith("%") else 1)
    return values


def queried(run, query):
    done = command("query", run.path, query, "--json")
    assert done.returncode == 0, done.stderr
    found = [row for row in json.loads(done.stdout) if row["value"] is not None]
    return {(row["rank"], row["step"]): float(row["value"]) for row in found}


def assert_agrees(chart, expected, label, names=(), rel=1e-5):
    shown = shown_in(chart, names)
    assert shown and shown == pytest.approx(expected, rel=rel), label


@pytest.mark.parametrize("level", ["auto", "op"])
def test_every_layer_and_curve_agrees_with_its_query(record_ranks, show, level):
    run = record_ranks(train, 2, level=level, monitors=1)
    with show(run.report()) as page:
        select = page.get_by_label("Show")
        layers = select.locator("option").evaluate_all("options => options.map(option => option.value)")
        assert set(layers) == sources.LAYERS.keys() - {"replicas", "device"}
        by_title = {}
        for layer in layers:
            select.select_option(layer)
            source = sources.LAYERS[layer]
            by_title[source.title] = queried(run, page.locator("#heat-0 .query pre").text_content())
            rel = 1e-3 if source.scale == "share" else 1e-5
            assert_agrees(page.locator("#heat-0 .chart"), by_title[source.title], layer, source.names, rel)

        for name in ("loss", "tokens"):
            logged = f"max(if(isnan(value), 'inf', value)) AS value FROM scalars WHERE name = '{name}'"
            by_title[name] = queried(run, f"SELECT rank, step, {logged} GROUP BY ALL")
        figures = page.locator("#costs-0 figure, #scalars-0 figure").all()
        assert len(figures) == 7
        for figure in figures:
            title = figure.locator("h3").inner_text()
            assert_agrees(figure.locator(".chart"), by_title[title], title)

        for name, num_curves in (("TwoOutputs", 6), ("TwoOutputs.fc2.weight", 4)):
            page.evaluate("module => choose({ module })", name)
            figures = page.locator("#modules-0 figure").all()
            assert len(figures) == num_curves
            for figure in figures:
                query = figure.locator(".query pre").text_content()
                assert_agrees(figure.locator(".chart"), queried(run, query), query)

        page.evaluate("choose({ metric: 'weight: update ratio', of: 'TwoOutputs.fc1.weight' })")
        where = "metric = 'update_ratio' AND name = 'TwoOutputs.fc1.weight' AND isfinite(value)"
        expected = queried(run, f"SELECT rank, step, value FROM monitors WHERE {where}")
        assert_agrees(page.locator("#monitors-0 .chart"), expected, "monitors")

        cells = page.locator(".path tbody tr").first.locator("td").all_text_contents()
        birth = run.findings[0].evidence["birth"]
        (counts,) = rows(
            run, f"SELECT rank, step, num_nan, num_inf FROM records WHERE (rank, seq) = (1, {birth['seq']})"
        )
        assert tuple(map(int, cells[:2] + cells[-2:])) == counts
