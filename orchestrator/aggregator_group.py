"""Starts the aggregators of one launch, and joins them to the coordinator."""

import contextlib
from typing import Any

import ray

from probe.orchestrator.aggregator import Aggregator
from probe.orchestrator.aggregator_client import poll_interval_s
from probe.orchestrator.waker import MAX_HOSTS, Waker

_OPTIONS = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}


class AggregatorGroup:
    """`hosts` has each one's actor options and ranks, and `beside_coordinator` the options for that node."""

    def __init__(
        self, coordinator: Any, hosts: list[tuple[dict[str, Any], list[int]]], beside_coordinator: dict[str, Any]
    ) -> None:
        interval_s = poll_interval_s(sum(len(ranks) for _, ranks in hosts))
        self.waker: Any = ray.remote(Waker).options(max_concurrency=MAX_HOSTS, **_OPTIONS | beside_coordinator).remote()
        aggregator_class = ray.remote(Aggregator)
        self.handles: list[Any] = [
            aggregator_class.options(**_OPTIONS | options).remote(coordinator, self.waker, host, len(ranks), interval_s)
            for host, (options, ranks) in enumerate(hosts)
        ]
        joined = [(handle, ranks) for handle, (_, ranks) in zip(self.handles, hosts, strict=True)]
        # Calls from different processes have no order, so no rank may start before this one is over.
        with contextlib.suppress(ray.exceptions.RayError):  # polling tells of a lost coordinator
            ray.get(coordinator.use_aggregators.remote(joined, self.waker))

    def shutdown(self) -> None:
        for actor in (*self.handles, self.waker):
            ray.kill(actor)
