"""The page of a large run: its size, and how soon Chromium has drawn it. Noise stands in for the records."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import streams

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import browser
from tables import noisy_batch

import probe
from probe.report.overview import world
from probe.report.page import pages

# As many modules and parameters as a Llama of 80 layers.
NAMES = [f"Llama.layers.{layer}.part{part}" for layer in range(80) for part in range(28)]


def widest_page(run, num_ranks, num_steps):
    """Every rank has every step. Those that get a line of their own have all names at every 50th."""
    finding, steps = run.findings[0], np.arange(num_steps)
    builder = world.Builder(list(range(num_ranks)), 0, num_steps - 1, run.findings)
    for rank in range(num_ranks):
        batches = [noisy_batch(rank, steps, ["Llama"], (num_ranks // 5, num_steps // 3, 30))]
        batches += [noisy_batch(rank, steps[::50], NAMES)] if rank < 8 or rank in finding.ranks else []
        builder.add_rank(rank, batches)
    return pages.of_drawn(run._stored, run.findings, pages.Drawn({"default": builder.overview(pages.MAX_VALUES)}))


def seconds_to_open(path, rounds=5):
    """Until the verdict is painted, and until the charts on the first screens are."""
    found = []
    with browser.chromium() as chromium:
        for _ in range(rounds):
            with browser.opened(chromium, path, height=1200) as page:
                drawn = "document.querySelector('#heat-0 .heatmaplayer image') && performance.now()"
                painted = "performance.getEntriesByName('first-contentful-paint')[0].startTime"
                drawn_ms = page.wait_for_function(f"() => {drawn}").json_value()
                found.append((page.evaluate(painted) / 1000, drawn_ms / 1000))
    return [statistics.median(timings) for timings in zip(*found, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="a folder for the two pages")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, num_steps = Path(name), 10
        streams.store_as(
            streams.record(scratch / "job", num_steps, "overflow", "module"), options.ranks, scratch / "wide"
        )
        run, folder = probe.open(scratch / "wide"), options.keep or scratch
        assert not run.ok
        started_s = time.perf_counter()
        run.report(folder / "stored.html")
        seconds, count = time.perf_counter() - started_s, run.records().count_rows()
        print(
            f"{options.ranks} stored ranks of {num_steps} steps: {count / 1e6:.0f} million records in {seconds:.0f} s"
        )
        (folder / "widest.html").write_text(widest_page(run, options.ranks, options.steps))
        for path in (folder / "stored.html", folder / "widest.html"):
            verdict_s, charts_s = seconds_to_open(path)
            print(
                f"{path.stem}: {path.stat().st_size / 1e6:.1f} MB, verdict {verdict_s:.2f} s, charts {charts_s:.2f} s"
            )


if __name__ == "__main__":
    main()
