"""The options of the live verdict. They are not stored in the run, since a webhook's URL is a secret."""

import datetime
import math
import os
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import pydantic

MAX_HANG_TIMEOUT_S = 1e8


class Webhook(pydantic.BaseModel, extra="forbid", frozen=True):
    """Where findings are posted. Without a `format`, the URL's host tells."""

    url: str = pydantic.Field(repr=False)
    format: Literal["json", "slack"] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @pydantic.field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give an address that begins with https:// or http://")
        return url.strip()

    @property
    def is_for_slack(self) -> bool:
        if self.format is None:
            return urlsplit(self.url).hostname == "hooks.slack.com"
        return self.format == "slack"


class Prometheus(pydantic.BaseModel, extra="forbid", frozen=True):
    """A port to be scraped, or a file for the node exporter."""

    host: str = "127.0.0.1"
    port: int = pydantic.Field(default=9400, ge=1, le=65535)
    file: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, int | str | os.PathLike):
            return value
        text = str(value).strip()
        if text.endswith(".prom"):
            return {"file": os.path.abspath(os.path.expanduser(text))}
        host, _, port = text.rpartition(":")
        if not port.isdecimal():
            raise ValueError("give a port, HOST:PORT, or a file whose name ends in .prom")
        return {"host": host.strip("[]"), "port": port} if host else {"port": port}


def _seconds(value: Any) -> Any:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool):
        raise ValueError("expected a number of seconds")
    return MAX_HANG_TIMEOUT_S if value == math.inf else value


def _local_folder(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in os.fspath(value):
        raise ValueError("give a folder on this host, such as the one that your own event files are in")
    return os.path.abspath(os.path.expanduser(value))


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _unstored(default: Any) -> Any:
    return pydantic.Field(default=default, exclude=True)


class Live(pydantic.BaseModel, extra="forbid", frozen=True):
    """They are given along with the capture options, so `Capture` has them too."""

    live: bool = _unstored(True)
    hang_timeout: Annotated[float, pydantic.BeforeValidator(_seconds), pydantic.Field(gt=0)] | None = _unstored(None)
    on_error: Annotated[Literal["continue", "stop"], pydantic.BeforeValidator(_word)] = _unstored("continue")
    webhook: Webhook | None = _unstored(None)
    tensorboard: Annotated[str, pydantic.BeforeValidator(_local_folder)] | None = _unstored(None)
    prometheus: Prometheus | None = _unstored(None)

    @property
    def may_stop(self) -> bool:
        return self.hang_timeout is not None or self.on_error == "stop"

    @property
    def has_outlets(self) -> bool:
        return self.webhook is not None or self.has_curves

    @property
    def has_curves(self) -> bool:
        return self.tensorboard is not None or self.prometheus is not None

    @property
    def needing_a_watcher(self) -> list[str]:
        """The names of those that are set and mean nothing with `live=False`."""
        fields = Live.model_fields
        return [name for name in fields if name != "live" and getattr(self, name) != fields[name].default]
