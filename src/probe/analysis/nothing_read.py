"""The error of a run of which nothing could be read. With no rows, no check finds a fault, and that proves nothing."""

from collections.abc import Iterable

from probe.analysis.finding import Finding
from probe.analysis.state.rank import Rank
from probe.analysis.world import World
from probe.storage.events import Gap
from probe.storage.reader.stored_run import StoredRank

_KIND = "missing_records"
_WHERE = "all ranks"


def is_unread(world: World, stored_ranks: Iterable[StoredRank]) -> bool:
    """Whether it has no record and no collective, and no rank of which that is all there is to say."""
    if world.num_records or any(rank.history.call_sites for rank in world.ranks.values()):
        return False
    without_manifest = {stored.keys.rank for stored in stored_ranks if stored.is_manifest_damaged}
    return all(rank.number in without_manifest or _may_have_lost_rows(rank) for rank in world.ranks.values())


def _may_have_lost_rows(rank: Rank) -> bool:
    has_gap = any(isinstance(event, Gap) for _, event in rank.notices)
    was_cut_short = rank.state in ("stopped", "interrupted")
    return bool(rank.damage or rank.manifest.unwritten) or has_gap or was_cut_short


def finding(label: str = "run") -> Finding:
    return Finding.create(
        _KIND,
        "error",
        f"no verdict: no rank's records could be read in the {label}",
        advice="check that the job got as far as training, and that all of its output folder is here",
        where=_WHERE,
    )


def is_only_error(findings: Iterable[Finding]) -> bool:
    """Whether there is no verdict, neither good nor bad."""
    errors = {(finding.kind, finding.where) for finding in findings if finding.severity == "error"}
    return errors == {(_KIND, _WHERE)}
