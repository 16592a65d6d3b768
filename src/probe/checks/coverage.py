"""Says aloud what was not recorded, so that silence never reads as health."""

from collections import defaultdict

from probe.analysis.finding import Finding, Severity
from probe.analysis.state.rank import Rank
from probe.utils import formatting
from probe.utils.ranges import Ranges

MAX_FINDINGS = 20


def gaps(ranks: dict[int, Rank], world_size: int, has_records: bool) -> list[Finding]:
    found: dict[tuple[Severity, str, str], list[tuple[int, int | None]]] = defaultdict(list)
    for number in range(world_size):
        if number not in ranks:
            found["warning", "ranks", "nothing was recorded, so a fault there can't be seen"].append((number, None))
    for number, rank in sorted(ranks.items()):
        for severity, where, text, step in _of_rank(rank):
            found[severity, where, text].append((number, step))
    if world_size and not (found or has_records) and all(map(_did_nothing, ranks.values())):
        text = "the job called no module, optimizer or collective while probe was on"
        found["warning", "job", text] = [(number, None) for number in ranks]
    findings = []
    for (severity, where, text), places in list(found.items())[:MAX_FINDINGS]:
        numbers = sorted({number for number, _ in places})
        step = min((step for _, step in places if step is not None), default=None)
        since = "" if step is None else f" from step {step}"
        message = f"missing records on {formatting.ranks(numbers)}{since}: {text}"
        findings.append(Finding("missing_records", severity, step, numbers, where, None, message))
    return findings + _unmatched(ranks)


def _did_nothing(rank: Rank) -> bool:
    return rank.manifest.ending.state == "returned" and not (rank.modules or rank.calls_made)


def _of_rank(rank: Rank) -> list[tuple[Severity, str, str, int | None]]:
    config = rank.manifest.config
    found: list[tuple[Severity, str, str, int | None]] = [("warning", "files", text, None) for text in rank.damage[:3]]
    for note in rank.notes:
        if note["kind"] == "unseen":
            found.append(("warning", note["topic"], note["message"], note["step"]))
        elif note["kind"] == "gap":
            found.append(("warning", "journal", note["reason"], note["step"]))
    if rank.manifest.unwritten and all(note.get("reason") != rank.manifest.unwritten for note in rank.notes):
        found.append(("warning", "journal", rank.manifest.unwritten, None))
    if rank.manifest.ending.state == "interrupted" and rank.manifest.ending.error:
        found.append(("warning", "launcher", f"{rank.manifest.ending.error}, which cut the job short", None))
    if (kept := config.get("keep_steps")) and rank.last_step - config.get("first_step", 0) > kept:
        text = f"keep_steps={kept} stores values only of the first and last steps, and of those around trouble"
        found.append(("info", "keep_steps", text, None))
    steps = Ranges.parse(config.get("steps"))
    if rank.number not in Ranges.parse(config.get("ranks")):
        found.append(("info", "ranks", f"only collectives were followed, since ranks={config['ranks']!r}", None))
    elif config.get("task") == "structure":
        found.append(("info", "task", 'no values were read, since task="structure"', None))
    elif rank.is_exhausted and not steps.overlaps(range(config.get("first_step", 0), rank.last_step + 1)):
        found.append(("warning", "steps", f"steps={config['steps']!r} selects none of the steps that ran", None))
    elif config.get("steps", "all") != "all":
        found.append(("info", "steps", f"values were read only in steps {config['steps']}", None))
    return found


def _unmatched(ranks: dict[int, Rank]) -> list[Finding]:
    """A pattern may fit only one pipeline stage, so it counts as unmatched only if it fits no rank."""
    per_rank = [
        {
            (option, glob)
            for note in rank.notes
            if note["kind"] == "unmatched"
            for option, globs in note["patterns"].items()
            for glob in globs
        }
        for rank in ranks.values()
        if rank.manifest.ending.state not in ("running", "died")
        and rank.number in Ranges.parse(rank.manifest.config.get("ranks"))
    ]
    names = list(next((rank.modules for rank in ranks.values() if rank.modules), ()))
    findings = []
    for option, glob in sorted(set.intersection(*per_rank)) if per_rank else ():
        example = f" Names look like {names[-1]!r}." if names else ""
        message = f"the pattern {glob!r} in {option} matched nothing.{example}"
        findings.append(Finding("unmatched_pattern", "warning", None, sorted(ranks), option, None, message))
    return findings
