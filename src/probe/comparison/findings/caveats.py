"""Says what a comparison has not seen, so that silence never reads as agreement."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import pyarrow.compute as pc

from probe.analysis import nothing_read
from probe.analysis.finding import Finding, Severity
from probe.comparison.compare_run import RunComparison
from probe.comparison.findings import settings
from probe.comparison.findings.evidence import ConfigurationEvidence
from probe.comparison.pairing.pairs import ONLY_IN_REFERENCE, ONLY_IN_RUN, Unmatched
from probe.comparison.pairing.readers import RunReader
from probe.utils import formatting

MIN_OVERLAP = 0.5
MAX_DAMAGE_SHOWN = 3
# Few would expect a clean comparison to let a larger error pass.
WIDE_LIMIT = 0.01


def caveats(comparison: RunComparison) -> Iterator[Finding]:
    """All findings of a finished comparison, other than its root causes."""
    yield from list(_nothing_read(comparison)) or _too_little_overlap(comparison)
    yield from _missing_records(comparison.run, "run")
    yield from _missing_records(comparison.reference, "reference")
    if comparison.early_stop is not None:
        step, message = comparison.early_stop
        yield Finding.create("not_compared", "warning", message, step=step, where="steps")
    yield from _long_steps(comparison)
    if not comparison.root_causes:
        yield from _inconclusive_steps(comparison)
        yield from _wide_limits(comparison)
    yield from _unmatched_tensors(comparison)
    yield from _unmatched_steps(comparison)
    yield from _compared_by_statistics(comparison)
    yield from _other_dtype(comparison)
    yield from _other_configuration(comparison)


def _nothing_read(comparison: RunComparison) -> Iterator[Finding]:
    if comparison.steps:
        return
    for label, run, own_steps in (
        ("run", comparison.run, comparison.steps_only_in_run),
        ("reference", comparison.reference, comparison.steps_only_in_reference),
    ):
        have_lost_rows = (
            reader.damage or reader.stored.manifest.unwritten or reader.stored.is_manifest_damaged
            for reader in run.readers.values()
        )
        if not own_steps and all(have_lost_rows):
            yield nothing_read.finding(label)


def _too_little_overlap(comparison: RunComparison) -> Iterator[Finding]:
    details = []
    if not comparison.steps:
        run_steps = _list_steps(comparison.steps_only_in_run)
        reference_steps = _list_steps(comparison.steps_only_in_reference)
        problem = f"the run has values of {run_steps}, and the reference of {reference_steps}"
        advice = "record the same steps in both"
    elif not comparison.num_computed or comparison.num_matched < MIN_OVERLAP * comparison.num_matchable:
        problem = f"{comparison.num_matched:,} of {comparison.num_matchable:,} tensors have a partner"
        if not comparison.num_computed:
            problem += ", and none that the training computed"
        for reason in (ONLY_IN_RUN, ONLY_IN_REFERENCE):
            names = sorted({tensor.name for tensor in comparison.unmatched if tensor.reason == reason})
            if names:
                details.append(f"{reason}: {formatting.some(names)}")
        advice = "map the run's names to the reference's with names"
        if comparison.run.is_dump or comparison.reference.is_dump:
            advice = f"dump both at one level, or {advice}"
    else:
        return
    headline = f"too little overlap: {problem}"
    yield Finding.create("too_little_overlap", "error", headline, details=details, advice=advice, where="the runs")


def _list_steps(steps: list[int]) -> str:
    if not steps:
        return "no step"
    return formatting.steps(steps)


def _missing_records(run: RunReader, label: str) -> Iterator[Finding]:
    problems = []
    absent_ranks = set(range(run.world_size)) - run.readers.keys()
    if absent_ranks and not run.is_dump:
        problems.append(f"nothing was recorded on {formatting.ranks(absent_ranks)}")
    failed_ranks = []
    for rank, reader in run.readers.items():
        for damage in reader.damage:
            problems.append(f"rank {rank}: {damage}")
        if reader.stored.manifest.ending.state in ("raised", "died"):
            failed_ranks.append(rank)
    del problems[MAX_DAMAGE_SHOWN:]
    if failed_ranks:
        problems.append(f"{formatting.ranks(failed_ranks)} failed; probe check tells why")
    for problem in problems:
        yield Finding.create("missing_records", "warning", f"missing records in the {label}: {problem}", where="files")


def _long_steps(comparison: RunComparison) -> Iterator[Finding]:
    for steps, left_out in (
        (comparison.thinned_steps, "not all forward passes without a gradient, as of an evaluation, are compared"),
        (comparison.overlong_steps, "nothing is compared"),
    ):
        if steps:
            yield Finding.create(
                "not_compared",
                "warning",
                f"{left_out} in {formatting.steps(steps)}: there are too many tensors, and not all are bit-identical",
                advice="record fewer modules, or call probe.step() after every update and evaluation batch",
                step=steps[0],
                where="long step",
            )


def _inconclusive_steps(comparison: RunComparison) -> Iterator[Finding]:
    for reason, steps in comparison.inconclusive_steps.items():
        headline = f"a fault could pass for noise in {formatting.steps(steps)}: {reason}"
        yield Finding.create("not_compared", "warning", headline, step=steps[0], where="steps")


def _wide_limits(comparison: RunComparison) -> Iterator[Finding]:
    """Tells the median limit on the modules' outputs, in the first step and in the one where it is widest."""
    is_module_output = (pc.field("kind") == "module") & (pc.field("role") == "output")
    has_limit = (pc.field("distance") > 0) & pc.field("factor_limit").is_valid()
    limit_by_step: dict[int, float] = {}
    for table in comparison.tables:
        rows = table.filter(is_module_output & has_limit)
        if rows.num_rows:
            limit_by_step[rows["step"][0].as_py()] = statistics.median(rows["factor_limit"].to_pylist())
    if not limit_by_step or max(limit_by_step.values()) < WIDE_LIMIT:
        return
    first_step = min(limit_by_step)
    widest_step = max(limit_by_step, key=lambda step: limit_by_step[step])
    shown = [f"{100 * limit_by_step[step]:.2g}% at step {step}" for step in sorted({first_step, widest_step})]
    headline = f"a module's output could be scaled by about {', and '.join(shown)}, and pass for rounding"
    yield Finding.create("not_compared", "info", headline, where="limits")


def _unmatched_tensors(comparison: RunComparison) -> Iterator[Finding]:
    """A parameter that only one run has is a change of the model. Other tensors come and go with the implementation."""
    by_reason: dict[str, list[Unmatched]] = defaultdict(list)
    for tensor in sorted(comparison.unmatched):
        by_reason[tensor.reason].append(tensor)
    for reason, tensors in sorted(by_reason.items()):
        severity: Severity
        names = [tensor.name for tensor in tensors if tensor.role == "parameter"]
        if names:
            severity = "warning"
            count = formatting.count(len(names), "parameter")
        else:
            severity = "info"
            count = formatting.count(len(tensors), "tensor")
            names = sorted({tensor.name for tensor in tensors})
        headline = f"{count} not matched ({reason}): {formatting.some(names)}"
        yield Finding.create("unmatched", severity, headline, where=names[0])


def _unmatched_steps(comparison: RunComparison) -> Iterator[Finding]:
    if not comparison.steps:
        return  # too little overlap, which names the steps
    for label, steps in (("run", comparison.steps_only_in_run), ("reference", comparison.steps_only_in_reference)):
        if steps:
            headline = f"only the {label} has values of {formatting.steps(steps)}"
            yield Finding.create("not_compared", "info", headline, step=steps[0], where="steps")


def _compared_by_statistics(comparison: RunComparison) -> Iterator[Finding]:
    if comparison.has_imported_stats:
        headline = "where a dump has only statistics, a change that keeps min, max, mean and norm can't be placed"
        yield Finding.create("imported", "info", headline, where="dump")
    if comparison.splits_batch:
        headline = (
            "the batch is split differently, so activations are compared by their statistics, and not their gradients"
        )
        yield Finding.create("not_compared", "info", headline, where="layout")


def _other_dtype(comparison: RunComparison) -> Iterator[Finding]:
    pair = comparison.first_dtype_difference
    if pair is not None:
        dtypes = f"{pair.run.dtype} against {pair.reference.dtype}"
        headline = f"dtypes differ, first in the {pair.key.role} of {pair.run.name}: {dtypes}"
        yield Finding.create("dtype", "info", headline, where=pair.run.name)


def _other_configuration(comparison: RunComparison) -> Iterator[Finding]:
    changes = settings.changed_configuration(comparison.run, comparison.reference)
    if changes:
        yield Finding.create(
            "configuration",
            "info",
            "the configurations differ",
            details=map(str, changes),
            where="configuration",
            evidence=ConfigurationEvidence(changes=[change.evidence() for change in changes]),
        )
