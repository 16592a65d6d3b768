"""Offers a job's state to Prometheus: on a port, or as a file for the node exporter."""

import time
from collections import Counter
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily

from probe.analysis.finding import SEVERITIES, Finding
from probe.live.status import Status
from probe.worker_hooks.live_config import Prometheus

MAX_CURVES = 1000


class PrometheusOutlet:
    """All metrics are gauges, with the labels `run` and `world`."""

    def __init__(self, target: Prometheus, run: str, world: str) -> None:
        self._target = target
        self._labels = {"run": run, "world": world}
        self._latest: dict[str, float] = {}
        self._metrics: list[GaugeMetricFamily] = []
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._server = None
        if target.file is None:
            self._server, _ = prometheus_client.start_http_server(target.port, target.host, self._registry)

    def collect(self) -> list[GaugeMetricFamily]:
        return self._metrics

    def tell(self, finding: Finding) -> None:
        """Findings are counted from the status, since some clear again."""

    def update(self, status: Status) -> None:
        for _, tag, value in status.points:
            if tag in self._latest or len(self._latest) < MAX_CURVES:
                self._latest[tag] = value
        self._metrics = list(self._describe(status))
        if self._target.file is not None:
            prometheus_client.write_to_textfile(self._target.file, self._registry)

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()

    def _describe(self, status: Status) -> Iterator[GaugeMetricFamily]:
        for name, about, value in (
            ("step", "The lowest step that a rank is in.", status.lowest_step),
            ("ranks", "The size of the world.", status.num_ranks),
            ("ranks_waiting", "Ranks that have stood in a collective for a second.", len(status.waiting_ranks)),
            ("ranks_failed", "Ranks that have raised or died.", len(status.failed_ranks)),
            ("last_look_timestamp_seconds", "When the job was last judged.", time.time()),
        ):
            yield self._gauge(name, about, [], {(): value})
        counts: dict[tuple[str, ...], float] = {(severity,): 0 for severity in SEVERITIES}
        counts |= Counter((finding.severity,) for finding in status.findings)
        yield self._gauge("findings", "Findings by severity.", ["severity"], counts)
        kinds: dict[tuple[str, ...], float] = {}
        kinds |= Counter((finding.kind, finding.severity) for finding in status.findings)
        yield self._gauge("findings_of_kind", "Findings by kind.", ["kind", "severity"], kinds)
        curves: dict[tuple[str, ...], float] = {(tag,): value for tag, value in self._latest.items()}
        yield self._gauge("value", "The latest loss, gradient norm and logged scalars.", ["name"], curves)

    def _gauge(
        self, name: str, about: str, labels: list[str], values: dict[tuple[str, ...], float]
    ) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(f"probe_{name}", about, labels=[*self._labels, *labels])
        for key, value in values.items():
            gauge.add_metric([*self._labels.values(), *key], value)
        return gauge
