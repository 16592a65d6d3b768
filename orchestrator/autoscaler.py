"""Waits while Ray's autoscaler adds the nodes for a placement group. It tells no one which kinds of node it has."""

import json
import time
from typing import Any, NamedTuple

from ray._private import ray_constants
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv

from probe.utils.logs import get_logger

logger = get_logger(__name__)

# By default it looks at the demand every 5 s.
DECIDE_S = 20.0
MAX_WAIT_S = 1800.0
TELL_EVERY_S = 60.0
_POLL_S = 0.5
_TIMEOUT_S = 10


class _Report(NamedTuple):
    is_adding_nodes: bool
    # The resources of each placement group that it can't provide. Its first version does not tell.
    refused: list[list[dict[str, float]]]


def is_running() -> bool:
    """A cluster that can't grow has one too, unless probe has started it."""
    return _report() is not None


def provides(group: Any, what: str) -> bool:
    """Whether the group has become ready."""
    started_s = active_at_s = time.monotonic()
    tell_at_s = started_s
    while not group.wait(_POLL_S):
        report = _report()
        now_s = time.monotonic()
        if report is None or group.bundle_specs in report.refused or now_s > started_s + MAX_WAIT_S:
            return False
        if report.is_adding_nodes:
            active_at_s = now_s
        if now_s > active_at_s + DECIDE_S:
            return False
        if report.is_adding_nodes and now_s >= tell_at_s:
            logger.warning("waiting for the autoscaler to add %s (%.0f s so far)", what, now_s - started_s)
            tell_at_s = now_s + TELL_EVERY_S
    return True


def _report() -> _Report | None:
    if not is_autoscaler_v2(fetch_from_server=True):
        return _report_of_first_version()
    content = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=_TIMEOUT_S)
    state = autoscaler_pb2.GetClusterStatusReply.FromString(content).autoscaling_state  # type: ignore[attr-defined]
    if not state.autoscaler_state_version:
        return None
    refused = []
    for gang in state.infeasible_gang_resource_requests:
        refused.append([dict(request.resources_bundle) for request in gang.requests])
    return _Report(bool(state.pending_instance_requests or state.pending_instances), refused)


def _report_of_first_version() -> _Report | None:
    content = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    if not content:
        return None
    summary = json.loads(content).get("autoscaler_report") or {}
    return _Report(bool(summary.get("pending_nodes") or summary.get("pending_launches")), [])
