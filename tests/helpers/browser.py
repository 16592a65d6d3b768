"""Headless Chromium, which fails a test at any console error or request."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def chromium():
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
