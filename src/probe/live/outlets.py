"""The places that findings go to besides the log: a webhook, TensorBoard and Prometheus."""

import functools
from collections.abc import Callable
from typing import Protocol

from probe.analysis.finding import Finding
from probe.live.status import Status
from probe.storage.layout import DEFAULT_WORLD
from probe.utils import formatting, paths
from probe.utils.logs import get_logger
from probe.worker_hooks.live_config import Live

logger = get_logger(__name__)


class Outlet(Protocol):
    """One such place."""

    def tell(self, finding: Finding) -> None:
        """Called once for each error and warning."""

    def update(self, status: Status) -> None:
        """Called after each look at the job."""

    def close(self) -> None: ...


class Outlets:
    """One that fails says so once, and harms neither the others nor the job."""

    def __init__(self, options: Live, run: str, world: str = DEFAULT_WORLD) -> None:
        self._outlets: dict[str, Outlet] = {}
        self._failed: set[str] = set()
        for name in ("webhook", "tensorboard", "prometheus"):
            if getattr(options, name) is not None:
                self._try(name, functools.partial(self._open, name, options, run, world))

    def tell(self, finding: Finding) -> None:
        for name, outlet in self._outlets.items():
            self._try(name, functools.partial(outlet.tell, finding))

    def update(self, status: Status) -> None:
        for name, outlet in self._outlets.items():
            self._try(name, functools.partial(outlet.update, status))

    def close(self) -> None:
        while self._outlets:
            name, outlet = self._outlets.popitem()
            self._try(name, outlet.close)

    def _open(self, name: str, options: Live, run: str, world: str) -> None:
        """Each library is imported only for those who ask for it."""
        if name == "webhook" and options.webhook:
            from probe.live.webhook import WebhookOutlet

            self._outlets[name] = WebhookOutlet(options.webhook, run if world == DEFAULT_WORLD else f"{run} ({world})")
        elif name == "tensorboard" and options.tensorboard:
            from probe.live.tensorboard import TensorBoardOutlet

            folder = "probe" if world == DEFAULT_WORLD else f"probe-{world}"
            self._outlets[name] = TensorBoardOutlet(paths.expanded(options.tensorboard) / folder)
        elif name == "prometheus" and options.prometheus:
            from probe.live.prometheus import PrometheusOutlet

            self._outlets[name] = PrometheusOutlet(options.prometheus, run, world)

    def _try(self, name: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                logger.warning("the option %s has failed (%s). The job goes on", name, formatting.error_summary(error))
