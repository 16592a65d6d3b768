"""What became of ranks whose manifests still say that they are running."""

import math
import time
from collections.abc import Callable

from probe.storage.manifest import SILENT_AFTER_S, Ending, RankManifest

LAUNCHER_KILLED = "the launching process was killed"
# Ray takes about this long to end all the ranks of a launcher that is gone.
_AFTERMATH_NS = 5e9


def settle(ranks: dict[int, RankManifest], was_terminated: Callable[[int], bool], spooled: set[int]) -> None:
    """Fill in the endings of one world's ranks, as far as this host can tell them."""
    now_ns, silence_ns = time.time_ns(), SILENT_AFTER_S * 1e9
    running = {number: rank for number, rank in ranks.items() if rank.ending.state == "running"}
    silent: dict[int, RankManifest] = {}
    for number, rank in running.items():
        is_alive = rank.process_is_alive()
        if not is_alive and rank.launcher is not None and rank.launcher.is_alive() is False:
            rank.ending = Ending(state="interrupted", error=LAUNCHER_KILLED)
        elif is_alive is False:
            rank.ending = _death(was_terminated(number))
        elif is_alive is None and rank.alive_ns and now_ns - rank.alive_ns > silence_ns:
            silent[number] = rank
    _excuse_orphans(list(ranks.values()))
    newest_ns = max((rank.last_sign_ns for rank in ranks.values()), default=0)
    has_failed = any(rank.ending.state in ("raised", "died") for rank in ranks.values())
    is_over = has_failed or all(rank.ending.state != "running" or number in silent for number, rank in ranks.items())
    for number, rank in silent.items():
        if was_terminated(number):
            rank.ending = _death(True)
        elif is_over and newest_ns - rank.alive_ns > silence_ns:
            rank.ending = Ending(state="died", cause="host lost", error=f"host {rank.host} fell silent")
        elif has_failed:
            rank.ending = Ending(state="died", error=f"on host {rank.host}")
        else:
            rank.unwritten = (
                f"host {rank.host} has given no sign for over {SILENT_AFTER_S:.0f} s: it is gone, or can't write"
            )
    for number, rank in running.items():
        is_gone = rank.ending.state != "running" or number in silent
        if is_gone and rank.spool and number not in spooled:
            rank.unwritten = "; ".join(filter(None, (rank.unwritten, left_behind(rank))))


def _excuse_orphans(ranks: list[RankManifest]) -> None:
    """Ranks on other hosts could not see that the launcher was gone, only that they or their peers were ended."""
    orphans = [rank for rank in ranks if rank.ending.error == LAUNCHER_KILLED]
    since_ns = max((rank.last_sign_ns for rank in orphans), default=math.inf) - _AFTERMATH_NS
    for rank in ranks:
        if rank.ending.state in ("raised", "died") and rank.ending.time_ns >= since_ns:
            rank.ending = Ending(state="interrupted", error=LAUNCHER_KILLED, time_ns=rank.ending.time_ns)


def left_behind(rank: RankManifest) -> str:
    return f"the last rows may be only on host {rank.host}. Copy what {rank.spool} holds there into the run"


def _death(was_terminated: bool) -> Ending:
    return Ending(state="died", cause="terminated", error="SIGTERM") if was_terminated else Ending(state="died")
