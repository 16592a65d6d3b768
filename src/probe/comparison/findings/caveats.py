"""Says what a comparison has not seen, so that silence never reads as agreement."""

import statistics
from collections.abc import Iterator

import pyarrow.compute as pc

from probe.analysis.finding import Finding, Severity
from probe.comparison.compare_run import ComparedWorld
from probe.comparison.findings import settings
from probe.comparison.pairing.pairs import ONLY_IN_REFERENCE, ONLY_IN_RUN
from probe.comparison.pairing.readers import RecordedWorld
from probe.utils import formatting

MIN_OVERLAP = 0.5
MAX_DAMAGE_SHOWN = 3
# Few would expect a clean comparison to let a larger error pass.
WIDE_LIMIT = 0.01


def caveats(world: ComparedWorld) -> Iterator[Finding]:
    if problem := _too_little(world):
        yield _finding("too_little_overlap", "error", "the runs", f"too little overlap: {problem}")
    for who, recorded in (("run", world.run), ("reference", world.reference)):
        for text in _missing(recorded):
            yield _finding("missing_records", "warning", "files", f"missing records in the {who}: {text}")
    if world.stop is not None:
        yield _finding("not_compared", "warning", "steps", world.stop[1], world.stop[0])
    for reason, steps in world.blurred.items() if not world.suspects else ():
        text = f"a fault could pass for noise in {formatting.steps(steps)}: {reason}"
        yield _finding("not_compared", "warning", "steps", text, steps[0])
    if not world.suspects and (wide := _wide_limits(world)):
        yield _finding("not_compared", "info", "limits", wide)
    yield from _unmatched(world)
    for who, steps in zip(("run", "reference"), world.lone_steps, strict=True):
        if steps and world.steps:
            text = f"only the {who} has values of {formatting.steps(steps)}"
            yield _finding("not_compared", "info", "steps", text, steps[0])
    if world.has_summaries:
        text = "where a dump has only statistics, a change that keeps min, max, mean and norm can't be placed"
        yield _finding("imported", "info", "dump", text)
    if world.splits_batch:
        text = (
            "the batch is split differently, so activations are compared by their statistics, and not their gradients"
        )
        yield _finding("not_compared", "info", "layout", text)
    if (cast := world.first_cast) is not None:
        run, reference = cast.pair.run, cast.pair.reference
        text = f"dtypes differ, first in the {cast.pair.key.role} of {run.name}: {run.dtype} against {reference.dtype}"
        yield _finding("dtype", "info", run.name, text)
    if changes := settings.configuration(world.run, world.reference):
        message = formatting.lines("the configurations differ", *map(str, changes))
        evidence = {"changes": [each._asdict() for each in changes]}
        yield Finding("configuration", "info", None, [], "configuration", None, message, evidence)


def _too_little(world: ComparedWorld) -> str | None:
    if not world.steps:
        own, others = (formatting.steps(steps) if steps else "no step" for steps in world.lone_steps)
        return f"the run has values of {own}, and the reference of {others}\ntry: record the same steps in both"
    if world.num_computed and world.num_matched >= MIN_OVERLAP * world.num_matchable:
        return None
    examples = [
        f"{reason}: {formatting.some(names)}"
        for reason in (ONLY_IN_RUN, ONLY_IN_REFERENCE)
        if (names := sorted({each.name for each in world.unmatched if each.reason == reason}))
    ]
    computed = "" if world.num_computed else ", and none that the training computed"
    counts = f"{world.num_matched:,} of {world.num_matchable:,} tensors have a partner{computed}"
    levels = "dump both at one level, or " * (world.run.is_dump or world.reference.is_dump)
    return formatting.lines(counts, *examples, f"try: {levels}map the run's names to the reference's with names")


def _wide_limits(world: ComparedWorld) -> str | None:
    """By the median limit on the modules' outputs, in the first step and in the one where it is widest."""
    is_judged = (pc.field("kind") == "module") & (pc.field("role") == "output") & (pc.field("distance") > 0)
    limits = {
        rows["step"][0].as_py(): statistics.median(rows["factor_limit"].to_pylist())
        for table in world.tables
        if (rows := table.filter(is_judged & pc.field("factor_limit").is_valid())).num_rows
    }
    if not limits or max(limits.values()) < WIDE_LIMIT:
        return None
    steps = dict.fromkeys((min(limits), max(limits, key=limits.__getitem__)))
    sizes = ", and ".join(f"{100 * limits[step]:.2g}% at step {step}" for step in steps)
    return f"a module's output could be scaled by about {sizes}, and pass for rounding"


def _missing(world: RecordedWorld) -> list[str]:
    absent = set() if world.is_dump else set(range(world.size)) - world.ranks.keys()
    found = [f"nothing was recorded on {formatting.ranks(absent)}"] if absent else []
    found += [f"rank {rank.number}: {text}" for rank in world.ranks.values() for text in rank.damage]
    failed = [n for n, rank in world.ranks.items() if rank.stored.manifest.ending.state in ("raised", "died")]
    return found[:MAX_DAMAGE_SHOWN] + ([f"{formatting.ranks(failed)} failed; probe check tells why"] if failed else [])


def _unmatched(world: ComparedWorld) -> Iterator[Finding]:
    """A parameter that only one run has is a change of the model. Other tensors come and go with the implementation."""
    for reason in dict.fromkeys(sorted(each.reason for each in world.unmatched)):
        left = sorted(each for each in world.unmatched if each.reason == reason)
        parameters = [each.name for each in left if each.role == "parameter"]
        names = parameters or list(dict.fromkeys(each.name for each in left))
        counted = (
            formatting.count(len(parameters), "parameter") if parameters else formatting.count(len(left), "tensor")
        )
        text = f"{counted} not matched ({reason}): {formatting.some(names)}"
        yield _finding("unmatched", "warning" if parameters else "info", names[0], text)


def _finding(kind: str, severity: Severity, where: str, message: str, step: int | None = None) -> Finding:
    return Finding(kind, severity, step, [], where, None, message)
