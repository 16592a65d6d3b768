"""Orders origins across ranks by the collectives whose values were not read, as most are not at level `auto`."""

from collections import defaultdict
from collections.abc import Iterator

from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.checks.nonfinite.origin import Origin
from probe.storage.schema import REDUCING_OPS

_WITHOUT_VALUES = ("barrier", "monitored_barrier", "new_group")


def without_received(origins: list[Origin], ranks: dict[int, Rank]) -> list[Origin]:
    """Leaves out each origin that comes after a call which another rank entered with its own origin behind it."""
    # By the id of a match.
    senders: dict[int, set[int]] = defaultdict(set)
    for origin in origins:
        for call in _unread_calls(origin, ranks):
            # A stored value is read at the update, and was there all along.
            if call.op != "recv" and (call.seq > origin.record.seq or origin.kind == "stored"):
                senders[id(call.match)].add(call.rank)

    def may_be_received(origin: Origin) -> bool:
        for call in _unread_calls(origin, ranks):
            is_earlier = call.op != "send" and call.seq < origin.record.seq and origin.kind != "stored"
            if is_earlier and len(senders[id(call.match)]) > (call.rank in senders[id(call.match)]):
                return True
        return False

    return [origin for origin in origins if not may_be_received(origin)] or origins


def reductions_after(origin: Origin, rank: Rank) -> list[CollectiveCall]:
    """The unread ones, in the origin's step."""
    calls = _unread_calls(origin, {rank.number: rank})
    return [call for call in calls if call.seq > origin.record.seq and call.op in REDUCING_OPS]


def may_come_from_peers(origin: Origin, rank: Rank) -> bool:
    """Whether it is a gradient that was first read after a reduction that was not."""
    record = origin.record
    if record.role not in ("grad", "total_norm"):
        return False
    return any(call.seq < record.seq and call.op in REDUCING_OPS for call in _unread_calls(origin, {rank.number: rank}))


def _unread_calls(origin: Origin, ranks: dict[int, Rank]) -> Iterator[CollectiveCall]:
    record = origin.record
    step = ranks[record.rank].step(record.step)
    if step is None or "collective_values" in step.signals:
        return
    read = {found.call for found in step.having("kind", "collective")}
    for call in step.collectives.values():
        if call.seq not in read and call.op not in _WITHOUT_VALUES:
            yield call
