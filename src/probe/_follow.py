"""`probe check --follow` and `probe report --follow`: judges a running job as it goes, through its restarts."""

import contextlib
import time
from collections.abc import Callable, Hashable

from probe import _run
from probe.analysis.finding import Finding, in_world, is_news, take_new
from probe.analysis.rule_options import RuleOptions
from probe.live.outlets import Outlets
from probe.live.world_follower import WorldFollower
from probe.storage.reader.stored_run import StoredRun
from probe.utils.errors import OptionError, ProbeError
from probe.utils.logs import get_logger
from probe.worker_hooks.config import Capture

logger = get_logger(__name__)

PAUSE_S = 1.0
DEFAULT_WAIT_S = 60.0

# Takes a finding, and its attempt.
Tell = Callable[[Finding, int], None]
# Takes the run after each look, and all findings that are certain by then.
AfterLook = Callable[[StoredRun, list[Finding]], None]


class _Attempt:
    """Follows all worlds of one attempt."""

    def __init__(self, number: int, options: Capture, tell: Tell, after_look: AfterLook | None) -> None:
        self.number = number
        self._options = options
        self._rules = RuleOptions(options.silence, options.as_errors)
        self._tell = tell
        self._after_look = after_look
        self._followers: dict[str, WorldFollower] = {}
        self._outlets: dict[str, Outlets] = {}
        self._seen: dict[str, set[Hashable]] = {}

    def look(self, run: StoredRun) -> bool:
        """Returns whether the attempt is over."""
        is_over = bool(run.ranks)
        findings = []
        for world in (name for name, ranks in run.worlds.items() if ranks):
            follower = self._follower(run, world)
            status = follower.look(run)
            self._outlets[world].update(status)
            certain = follower.certain(status)
            findings += [in_world(finding, world) for finding in certain] if len(run.worlds) > 1 else certain
            for finding in filter(is_news, take_new(certain, self._seen[world])):
                self._tell(in_world(finding, world) if len(run.worlds) > 1 else finding, self.number)
                self._outlets[world].tell(finding)
            # A rank on a host that is gone counts as running, and has `unwritten`.
            is_lost = not any(rank.is_running and not rank.manifest.unwritten for rank in run.worlds[world])
            is_over &= status.is_final or (is_lost and any(rank.is_running for rank in run.worlds[world]))
        if self._after_look:
            self._after_look(run, findings)
        return is_over

    def judged(self, run: StoredRun) -> _run.Run:
        """No look may follow."""
        result = _run.Run(run, rules=self._rules, resumes=True)
        result._verdicts = {world: self._follower(run, world).final_verdict(run) for world in run.worlds}
        return result

    def close(self) -> None:
        for outlets in self._outlets.values():
            outlets.close()

    def _follower(self, run: StoredRun, world: str) -> WorldFollower:
        if world not in self._followers:
            self._followers[world] = WorldFollower(world, rules=self._rules, with_curves=self._options.has_curves)
            self._outlets[world] = Outlets(self._options, str(run.store), world)
            self._seen[world] = set()
        return self._followers[world]


def follow(
    path: str,
    attempt: int | None,
    options: Capture,
    wait_s: float | None,
    tell: Tell,
    after_look: AfterLook | None = None,
) -> _run.Run:
    """Returns when the job has ended, or at Ctrl-C with the verdict so far.

    It waits `wait_s` for a job to start, and for a restart after a rank has failed.
    """
    logger.info("following the job. Ctrl-C gives the verdict so far")
    takes_ended = wait_s is None
    wait_s = DEFAULT_WAIT_S if wait_s is None else wait_s
    run, is_earlier = _await_start(path, attempt, wait_s, takes_ended=takes_ended)
    if is_earlier:
        return _judged_anew(run, options)
    while True:
        with contextlib.closing(_Attempt(run.attempt, options, tell, after_look)) as followed:
            try:
                run, later = _follow_attempt(followed, run, wait_s if attempt is None else None)
            except KeyboardInterrupt:
                # It may have struck in the middle of a step's checks.
                return _judged_anew(run, options)
            if later is None:
                return followed.judged(run)
        logger.info("the job has started again, as attempt %d", later.attempt)
        run = later


def _judged_anew(run: StoredRun, options: Capture) -> _run.Run:
    return _run.Run(run, rules=RuleOptions(options.silence, options.as_errors), resumes=True)


def _follow_attempt(followed: _Attempt, run: StoredRun, wait_s: float | None) -> tuple[StoredRun, StoredRun | None]:
    """Returns its last state, and the attempt after it. With `wait_s` None, no other one is looked for."""
    deadline_s = None
    while True:
        if followed.look(run) and deadline_s is None:
            has_returned = all(rank.manifest.ending.state == "returned" for rank in run.ranks)
            if wait_s and not has_returned and max(run.attempts) == run.attempt:
                logger.info("the job has ended early. Waiting %g s for a restart", wait_s)
            deadline_s = time.monotonic() + (0 if has_returned else wait_s or 0)
        later = [number for number in run.attempts if number > run.attempt]
        if later and wait_s is not None:
            return run, StoredRun(run.store, later[0])
        if deadline_s is not None and time.monotonic() >= deadline_s:
            return run, None
        time.sleep(PAUSE_S)
        with contextlib.suppress(ProbeError):  # a store may be down for a while
            run = StoredRun(run.store, run.attempt)


def _await_start(path: str, attempt: int | None, wait_s: float, *, takes_ended: bool) -> tuple[StoredRun, bool]:
    """What had ended before is an earlier job, unless it is asked for by its attempt.

    With `takes_ended`, that one is taken if no other starts, and the second result says so.
    """
    deadline_s = time.monotonic() + wait_s
    earlier: int | None = None
    is_first_look = True
    while True:
        is_late = time.monotonic() >= deadline_s
        try:
            run = _run.stored_at(path, attempt)
        except OptionError:
            raise  # no wait mends the path itself
        except ProbeError:
            if is_late:
                raise
        else:
            is_running = any(rank.is_running for rank in run.ranks)
            if is_first_look and attempt is None and run.ranks and not is_running:
                earlier = run.attempt
                logger.info("the job that is in %s has ended. Waiting %g s for a new one", run.store, wait_s)
            if run.ranks and run.attempt != earlier:
                return run, False
            if is_late and takes_ended:
                if run.ranks:
                    logger.warning("no new job has started, so this is the verdict on the one that had ended before")
                return run, True
            if is_late:
                raise ProbeError(
                    f"no job has started in {run.store} within {wait_s:g} s. "
                    "Give a longer --wait, or leave out --follow for the verdict on one that has ended."
                )
        is_first_look = False
        time.sleep(PAUSE_S)
