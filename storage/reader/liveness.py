"""Works out what became of ranks whose manifests still say that they are running."""

import time
from collections.abc import Callable

from probe.storage.manifest import SILENT_AFTER_S, Ending, RankManifest

LAUNCHER_KILLED = "the launching process was killed"
# Ray takes about this long to end all the ranks of a launcher that is gone.
_TEARDOWN_NS = 5e9
_SILENT_AFTER_NS = SILENT_AFTER_S * 1e9
_FAILED = ("raised", "died")

_Ranks = dict[int, RankManifest]
_LoggedEnding = Callable[[int], Ending | None]


def infer_endings(
    ranks: _Ranks, logged_ending: _LoggedEnding, spooled: set[int], was_told_to_stop: Callable[[], bool]
) -> None:
    """Fill in the endings of one world's ranks, as far as this host can tell them.

    `logged_ending` is how a rank has died, if it has, by its logs. `spooled` are the ranks whose spool is on this host.
    """
    running = {number: rank for number, rank in ranks.items() if rank.ending.state == "running"}
    silent = _settle_local_ranks(running, logged_ending)
    _mark_ended_with_launcher(list(ranks.values()))
    _settle_silent_ranks(silent, ranks, logged_ending)
    if any(rank.ending.state == "stopped" for rank in ranks.values()) and was_told_to_stop():
        _mark_ended_for_stop(list(ranks.values()))
    for number, rank in running.items():
        is_gone = rank.ending.state != "running" or number in silent
        if is_gone and rank.spool and number not in spooled:
            rank.unwritten = "; ".join(filter(None, (rank.unwritten, left_behind(rank))))


def left_behind(rank: RankManifest) -> str:
    """The message for a rank whose last files may still be in its spool."""
    return f"the last rows may be only on host {rank.host}. Copy what {rank.spool} holds there into the run"


def _settle_local_ranks(running: _Ranks, logged_ending: _LoggedEnding) -> _Ranks:
    """End the ranks whose process or launcher is gone from this host. Returns the others that lack a heartbeat."""
    now_ns = time.time_ns()
    silent = {}
    for number, rank in running.items():
        is_alive = rank.process_is_alive()
        if not is_alive and rank.launcher is not None and rank.launcher.is_alive() is False:
            rank.ending = Ending(state="interrupted", error=LAUNCHER_KILLED)
        elif is_alive is False:
            rank.ending = logged_ending(number) or Ending(state="died")
        elif is_alive is None and rank.alive_ns and now_ns - rank.alive_ns > _SILENT_AFTER_NS:
            silent[number] = rank
    return silent


def _mark_ended_with_launcher(ranks: list[RankManifest]) -> None:
    """Ranks on other hosts could not see that the launcher was gone, only that they or their peers were ended."""
    last_signs_ns = [rank.last_sign_ns for rank in ranks if rank.ending.error == LAUNCHER_KILLED]
    if not last_signs_ns:
        return
    since_ns = max(last_signs_ns) - _TEARDOWN_NS
    for rank in ranks:
        if rank.ending.state in _FAILED and rank.ending.time_ns >= since_ns:
            rank.ending = Ending(state="interrupted", error=LAUNCHER_KILLED, time_ns=rank.ending.time_ns)


def _mark_ended_for_stop(ranks: list[RankManifest]) -> None:
    """Once one rank has followed the order to stop, torchrun ends the others, which may not have read it yet."""
    for rank in ranks:
        if rank.ending.cause == "terminated":
            rank.ending = Ending(state="stopped", time_ns=rank.ending.time_ns)


def _settle_silent_ranks(silent: _Ranks, ranks: _Ranks, logged_ending: _LoggedEnding) -> None:
    """Silence alone proves nothing, so a silent rank counts as dead only if the rest of its world says so."""
    newest_ns = max((rank.last_sign_ns for rank in ranks.values()), default=0)
    has_failed = any(rank.ending.state in _FAILED for rank in ranks.values())
    is_active = any(rank.ending.state == "running" and number not in silent for number, rank in ranks.items())
    is_over = has_failed or not is_active
    for number, rank in silent.items():
        logged = logged_ending(number)
        if logged is not None and logged.signal != "SIGKILL":
            rank.ending = logged
        elif is_over and newest_ns - rank.alive_ns > _SILENT_AFTER_NS:
            rank.ending = Ending(state="died", cause="host lost", error=f"host {rank.host} fell silent")
        elif has_failed:
            rank.ending = Ending(state="died", error=f"on host {rank.host}")
        else:
            rank.unwritten = (
                f"host {rank.host} has given no sign for over {SILENT_AFTER_S:.0f} s: it is gone, or can't write"
            )
