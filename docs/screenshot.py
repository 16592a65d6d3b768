"""Takes the README's picture: the report of `examples/overflow.py`."""

import runpy
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT / "tests/helpers"))

import browser  # noqa: E402

import probe  # noqa: E402

if __name__ == "__main__":
    train = runpy.run_path(str(CHECKOUT / "examples/overflow.py"))["train"]
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        run = probe.ray.launch(train, num_ranks=8, device="cpu", level="auto", output=folder)
        with browser.opened(chromium, run.path / "report.html") as page:
            page.wait_for_selector("#heat-0 .heatmaplayer image")
            last = page.locator("#heat-0").bounding_box()
            area = {"x": 0, "y": 0, "width": page.viewport_size["width"], "height": last["y"] + last["height"]}
            page.screenshot(path=CHECKOUT / "docs/report.png", clip=area)
