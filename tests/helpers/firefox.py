"""Debian's Firefox, headless. Playwright needs a build of its own, so this speaks WebDriver BiDi."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from websockets.sync.client import connect

ARROW_LEFT = "\ue012"
PATIENCE_S = 60
# It reaches no host, and so asks none for updates or settings.
PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


class CommandError(Exception):
    pass


class Page:
    def __init__(self, socket):
        self.problems = []
        self._socket = socket
        self._numbers = itertools.count()
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.getTree")["contexts"][0]["context"]

    def goto(self, address):
        self._send("browsingContext.navigate", context=self._context, url=address, wait="complete")

    def reload(self):
        """The page writes its address as it is left, which Firefox may take for the end of the reload."""
        self.until("window.isOld = true")
        with contextlib.suppress(CommandError):
            self._send("browsingContext.reload", context=self._context, wait="none")
        self.until("!window.isOld && document.documentElement.dataset.ready")

    def press(self, key):
        presses = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
        self._send(
            "input.performActions", context=self._context, actions=[{"type": "key", "id": "", "actions": presses}]
        )

    def until(self, expression):
        """Its value as text, once that is true. While a page loads, it may fail."""
        deadline = time.monotonic() + PATIENCE_S
        options = {"target": {"context": self._context}, "awaitPromise": False}
        answer = None
        while time.monotonic() < deadline:
            with contextlib.suppress(CommandError):
                answer = self._send("script.evaluate", expression=f"String(({expression}) || '')", **options)
                if answer["type"] == "success" and answer["result"]["value"]:
                    return answer["result"]["value"]
            time.sleep(0.1)
        raise AssertionError(f"never true: {expression}. {answer} {self.problems}")

    def _send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE_S))).get("id") != number:
            if message["params"]["level"] == "error":
                self.problems.append(message["params"]["text"])
        if message["type"] != "success":
            raise CommandError(message)
        return message["result"]


@contextlib.contextmanager
def opened(path):
    """Fails at any error in the page's console."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "this test needs Firefox on the PATH"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items()]
        Path(profile, "user.js").write_text("".join(lines))
        command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
                with connect(f"{address}/session", proxy=None) as socket:
                    page = Page(socket)
                    page.goto(path.absolute().as_uri())
                    yield page
                    assert not page.problems
            finally:
                process.terminate()
