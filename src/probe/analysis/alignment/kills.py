"""Tells a rank that failed by itself from one that was ended because the job hung."""

from probe.analysis.alignment.matching import was_refused
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank

MIN_STUCK_S = 8.0
# Two ranks that died together may have given their last signs this far apart.
_HEARTBEAT_SLACK_NS = 20e9


def failed_in(rank: Rank) -> CollectiveCall | None:
    """The call that the back end gave up on, if that is what the rank raised."""
    failed = rank.failed
    if failed is None or rank.state not in ("raised", "died"):
        return None
    if was_refused(failed) or failed.step + 1 < rank.last_step:
        return None
    return failed


def timed_out(call: CollectiveCall) -> bool:
    """Whether the back end's error says so."""
    error = (call.completion["error"] or "").lower() if call.completion else ""
    return "timed out" in error or "timeout" in error


def was_aborted(rank: Rank) -> bool:
    """Of a rank that was waiting: by the back end's watchdog."""
    return rank.manifest.ending.signal == "SIGABRT"


def killed_while_stuck(ranks: dict[int, Rank], waiting: list[Rank]) -> set[int]:
    """SIGTERM comes from a launcher or a scheduler. So does SIGKILL, if a waiting rank had given up by then."""
    gave_up_ns = min((rank.manifest.last_sign_ns for rank in waiting if _has_given_up(rank)), default=None)
    killed = set()
    for number, rank in ranks.items():
        ending = rank.manifest.ending
        if ending.state != "died" or rank.stall is None or rank.stall.blocked_in or rank.stall.quiet_s < MIN_STUCK_S:
            continue
        is_last = gave_up_ns is not None and gave_up_ns <= rank.manifest.last_sign_ns + _HEARTBEAT_SLACK_NS
        if ending.cause == "terminated" or (is_last and _was_killed(rank)):
            killed.add(number)
    return killed


def _has_given_up(rank: Rank) -> bool:
    """It has timed out, or was killed along with the whole job."""
    failed = failed_in(rank)
    if failed is not None and failed.completion is not None:
        return timed_out(failed)
    return was_aborted(rank) or _was_killed(rank)


def _was_killed(rank: Rank) -> bool:
    """Without a word, and not for its memory."""
    ending = rank.manifest.ending
    is_low_on_memory = "host" in rank.memory and rank.memory["host"].is_low
    is_silent = ending.error in (None, "SIGKILL") and ending.cause is None
    return ending.state == "died" and is_silent and not is_low_on_memory
