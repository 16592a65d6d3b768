"""Headless Chromium, which fails a test at any console error or request."""

import contextlib
import shutil

import pytest

FLAGS = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # the environments of other versions lack it

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "the page's tests need Chromium on the PATH"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, path, height=3000, **options):
    problems, address = [], path.absolute().as_uri()
    with browser.new_page(viewport={"width": 1280, "height": height}, **options) as page:
        page.set_default_timeout(20_000)
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address)
        try:
            page.wait_for_selector("html[data-ready]")
            yield page
        finally:
            assert not problems, problems


@pytest.fixture(scope="module")
def show():
    """Opens a page, and fails at any console error or request. One tab serves all: a new one takes seconds."""

    @contextlib.contextmanager
    def show(path, choices="", color_scheme="light"):
        tab.goto("about:blank")
        problems.clear()
        requests.clear()
        address = path.absolute().as_uri()
        tab.emulate_media(color_scheme=color_scheme)
        tab.goto(f"{address}#{choices}")
        try:
            tab.wait_for_selector("html[data-ready]")
            yield tab
        finally:
            outside = {request for request in requests if not request.startswith("blob:")}
            assert not problems and outside == {address}, (problems, requests)

    def on_console(message):
        if message.type in ("error", "warning"):
            problems.append(message.text)

    problems = []
    requests = []
    with chromium() as browser, browser.new_page(viewport={"width": 1280, "height": 6000}) as tab:
        tab.set_default_timeout(20_000)
        tab.on("console", on_console)
        tab.on("pageerror", lambda error: problems.append(error.stack))
        tab.on("request", lambda request: requests.append(request.url.partition("#")[0]))
        yield show


def plotted(page, selector, expression):
    page.wait_for_function("selector => document.querySelector(selector).data", arg=selector)
    return page.locator(selector).first.evaluate(f"chart => {expression}")


def ticks(page, selector):
    """The labels of a heat map's colour bar, from the bottom."""
    return plotted(page, selector, "chart.data[0].colorbar.ticktext.map(plain)")
