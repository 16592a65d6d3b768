"""Posts findings to a URL, from a thread of its own."""

import dataclasses
import html
import json
import queue
import threading
import time
import urllib.error
import urllib.request
from typing import Any

from probe.analysis.finding import Finding
from probe.live.status import Status
from probe.utils.logs import get_logger
from probe.worker_hooks.live_config import Webhook

logger = get_logger(__name__)

TIMEOUT_S = 5.0
RETRY_AFTER_S = (1.0, 10.0)
MAX_WAITING = 100
# Slack cuts a longer message.
MAX_SLACK_CHARS = 3000


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and the finding would seem delivered."""

    def redirect_request(self, *_: Any) -> None:
        return None


class WebhookOutlet:
    """The URL is a secret, so no message has it."""

    def __init__(self, webhook: Webhook, run: str) -> None:
        self._webhook = webhook
        self._run = run
        self._bodies: queue.Queue[bytes | None] = queue.Queue()
        self._thread = threading.Thread(target=self._post_all, name="probe-webhook", daemon=True)
        self._thread.start()

    def tell(self, finding: Finding) -> None:
        if self._bodies.qsize() < MAX_WAITING:
            self._bodies.put(json.dumps(self._message(finding)).encode())

    def update(self, status: Status) -> None:
        """Only findings are posted."""

    def close(self) -> None:
        self._bodies.put(None)
        self._thread.join(TIMEOUT_S)

    def _message(self, finding: Finding) -> dict[str, Any]:
        text = f"{finding.severity}: {finding}"
        if self._webhook.is_for_slack:
            # Escaped, so that a name in a finding can't become a link or a mention.
            return {"text": html.escape(f"{text[:MAX_SLACK_CHARS]}\nrun: {self._run}", quote=False), "mrkdwn": False}
        return {"text": text, "run": self._run, "finding": dataclasses.asdict(finding)}

    def _post_all(self) -> None:
        while body := self._bodies.get():
            problem = self._post(body)
            for pause_s in RETRY_AFTER_S:
                if problem:
                    time.sleep(pause_s)
                    problem = self._post(body)
            if problem:
                logger.warning("a finding has not reached the webhook: %s", problem)

    def _post(self, body: bytes) -> str | None:
        """Returns what went wrong."""
        try:
            request = urllib.request.Request(self._webhook.url, body, {"Content-Type": "application/json"})
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_S).close()
        except urllib.error.HTTPError as error:
            return f"it answered {error.code}"
        except Exception as error:
            return type(getattr(error, "reason", error)).__name__
        return None
