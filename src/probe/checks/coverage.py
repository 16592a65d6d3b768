"""The check that says what was not recorded, so that silence never reads as health."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from probe.analysis.check import Check
from probe.analysis.finding import Finding, Severity
from probe.analysis.state.rank import Rank
from probe.storage.events import Gap, NotRecorded
from probe.utils import formatting
from probe.utils.ranges import Ranges

MAX_FINDINGS = 20
MAX_DAMAGE_PER_RANK = 3
_parse_text = functools.lru_cache(16)(Ranges.parse)


class _Missing(NamedTuple):
    """Ranks that lack the same records share one finding."""

    severity: Severity
    where: str
    reason: str


_NO_RANK = _Missing("warning", "ranks", "nothing was recorded, so a fault there can't be seen")
_NO_TRAINING = _Missing("warning", "job", "the job called no module, optimizer or collective while probe was on")


class MissingRecords(Check):
    """Finds the kind `missing_records`: a warning for what was lost, and an info for what the options leave out."""

    def provisional(self) -> Iterator[Finding]:
        world = self.world
        ranks_of: dict[_Missing, set[int]] = defaultdict(set)
        first_steps: dict[_Missing, int] = {}
        if world.is_complete and (absent := set(range(world.size)) - world.ranks.keys()):
            ranks_of[_NO_RANK] = absent
        for number, rank in sorted(world.ranks.items()):
            for missing, step in _lost(rank):
                ranks_of[missing].add(number)
                if step is not None:
                    first_steps[missing] = min(step, first_steps.get(missing, step))
            for missing in _left_out(rank):
                ranks_of[missing].add(number)
        if not ranks_of and self._did_nothing():
            ranks_of[_NO_TRAINING] = set(world.ranks)
        for missing, numbers in list(ranks_of.items())[:MAX_FINDINGS]:
            yield _describe(missing, sorted(numbers), first_steps.get(missing))

    def _did_nothing(self) -> bool:
        world = self.world
        if not world.has_returned or world.num_records:
            return False
        return not any(rank.modules or rank.history.call_sites for rank in world.ranks.values())


def _describe(missing: _Missing, ranks: list[int], step: int | None) -> Finding:
    since = "" if step is None else f" from step {step}"
    headline = f"missing records on {formatting.ranks(ranks)}{since}: {missing.reason}"
    return Finding.create("missing_records", missing.severity, headline, step=step, ranks=ranks, where=missing.where)


def _lost(rank: Rank) -> Iterator[tuple[_Missing, int | None]]:
    """With the step from which, if that is known."""
    for problem in rank.damage[:MAX_DAMAGE_PER_RANK]:
        yield _Missing("warning", "files", problem), None
    gap_reasons = set()
    for step, event in rank.notices:
        if isinstance(event, NotRecorded):
            yield _Missing("warning", event.topic, event.message), step
        elif isinstance(event, Gap):
            gap_reasons.add(event.reason)
            yield _Missing("warning", "journal", event.reason), step
    manifest = rank.manifest
    if manifest.unwritten and manifest.unwritten not in gap_reasons:
        yield _Missing("warning", "journal", manifest.unwritten), None
    if rank.state == "interrupted" and manifest.ending.error:
        yield _Missing("warning", "launcher", f"{manifest.ending.error}, which cut the job short"), None


def _ranges(value: object) -> Ranges:
    """Each verdict asks for those of every rank."""
    return _parse_text(value) if isinstance(value, str) else Ranges.parse(value)


def _left_out(rank: Rank) -> Iterator[_Missing]:
    config = rank.config
    num_kept = config.get("keep_steps")
    if num_kept and rank.last_step - rank.first_step > num_kept:
        reason = f"keep_steps={num_kept} stores values only of the first and last steps, and of those around trouble"
        yield _Missing("info", "keep_steps", reason)
    if rank.first_thinned_step is not None:
        reason = f"to stay within max_disk_mb={config['max_disk_mb']:g}, most later steps keep only their loss"
        yield _Missing("info", "max_disk_mb", reason)
    steps_that_ran = range(rank.first_step, rank.last_step + 1)
    if rank.number not in _ranges(config.get("ranks")):
        yield _Missing("info", "ranks", f"only collectives were followed, since ranks={config['ranks']!r}")
    elif config.get("task") == "structure":
        yield _Missing("info", "task", 'no values were read, since task="structure"')
    elif rank.is_exhausted and not _ranges(config.get("steps")).overlaps(steps_that_ran):
        yield _Missing("warning", "steps", f"steps={config['steps']!r} selects none of the steps that ran")
    elif config.get("steps", "all") != "all":
        yield _Missing("info", "steps", f"values were read only in steps {config['steps']}")
