"""Compares all tensors of two checkpoints, and words the outcome."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from probe.analysis.finding import Finding, by_severity
from probe.comparison import table
from probe.comparison.checkpoints import differences, matching
from probe.comparison.checkpoints.differences import Difference
from probe.comparison.findings.caveats import MIN_OVERLAP
from probe.comparison.findings.evidence import DifferenceEvidence
from probe.comparison.pairing.name_rules import NameRules
from probe.comparison.pairing.pairs import ONLY_IN_REFERENCE, ONLY_IN_RUN
from probe.comparison.runs import Compared, unused_rule_findings
from probe.interop.checkpoints.folders import Checkpoint
from probe.interop.checkpoints.stored_tensor import StoredTensor
from probe.utils import formatting
from probe.utils.errors import ProbeError

NOISE_FACTOR = 4
MAX_NAMES_LISTED = 20
# Those that are errors, the gravest first, each with what to try.
_CAUSES = {
    "shape": "check the two models' sizes, and that no rank's file is missing",
    "non-finite": "go back to an earlier checkpoint, and record the training from there",
    "order": "check how the conversion transposes it, and how it splits fused weights among the ranks",
    "values": "if they come from two trainings, record both and compare the runs, which finds the first cause",
}


class _Result(NamedTuple):
    name: str
    reference_name: str
    run: StoredTensor
    reference: StoredTensor
    difference: Difference
    # From the noise, if that is given.
    limit: float | None = None

    @property
    def kind(self) -> str:
        if self.difference.kind == "values" and self.limit is not None and self.difference.distance <= self.limit:
            return "rounding"
        return self.difference.kind


def num_elements(tensors: list[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def compare(
    run: Checkpoint,
    reference: Checkpoint,
    noise: Checkpoint | None,
    names: Mapping[str, str],
    advance: Callable[[float], None],
) -> Compared:
    """`advance` is told how many more of the run's elements are done."""
    rules = NameRules(names)
    run_names = matching.by_common_name([*run.tensors, *run.unreadable], rules)
    reference_names = matching.by_common_name([*reference.tensors, *reference.unreadable])
    noise_tensors = _by_reference_name(noise, reference_names)
    results = []
    unmatched = {}
    for common, name in run_names.items():
        partner = reference_names.get(common)
        if partner is None:
            unmatched[name] = ONLY_IN_RUN
        elif reason := run.unreadable.get(name) or reference.unreadable.get(partner):
            unmatched[name] = reason
        else:
            theirs = reference.tensors[partner]
            result = _Result(name, partner, *_worst(run.tensors[name], theirs))
            if result.kind == "values" and partner in noise_tensors:
                result = result._replace(limit=NOISE_FACTOR * _worst(noise_tensors[partner], theirs)[2].distance)
            results.append(result)
        advance(num_elements(run.tensors.get(name, [])))
    unmatched |= {name: ONLY_IN_REFERENCE for common, name in reference_names.items() if common not in run_names}

    findings = _difference_findings(results)
    findings += _unmatched_findings(unmatched, len(results), min(len(run_names), len(reference_names)))
    findings += _dtype_findings(results) + unused_rule_findings(rules)
    unmatched_rows = [{"name": name, "reason": reason} for name, reason in unmatched.items()]
    return Compared(
        findings=by_severity(findings),
        table=pa.Table.from_pylist(list(map(_row, results)), table.SCHEMA),
        unmatched=pa.Table.from_pylist(unmatched_rows, table.UNMATCHED_SCHEMA),
        steps=[],
        is_identical=all(result.kind == "identical" for result in results),
    )


def _by_reference_name(noise: Checkpoint | None, reference_names: dict[str, str]) -> dict[str, list[StoredTensor]]:
    if noise is None:
        return {}
    own_names = matching.by_common_name(noise.tensors)
    if not own_names.keys() & reference_names.keys():
        raise ProbeError(f"{noise.path} has nothing in common with the reference. Give a rerun's checkpoint as noise.")
    return {name: noise.tensors[own_names[common]] for common, name in reference_names.items() if common in own_names}


def _worst(run: list[StoredTensor], reference: list[StoredTensor]) -> tuple[StoredTensor, StoredTensor, Difference]:
    """Of a name that is in several files, the pair that differs most."""
    measured = [(*pair, differences.measure(*pair)) for pair in matching.pairs(run, reference)]
    if not measured:
        return run[0], reference[0], Difference("shape")
    return min(measured, key=lambda result: _gravity(result[2]))


def _gravity(difference: Difference) -> tuple[int, float]:
    """The lowest is the gravest."""
    kinds = [*_CAUSES, "dtype", "rounding", "identical"]
    return kinds.index(difference.kind), -difference.distance


def _difference_findings(results: list[_Result]) -> list[Finding]:
    """One for each cause. A checkpoint has no order in time, so each names the tensor that differs most."""
    findings = []
    for cause, advice in _CAUSES.items():
        differing = [result for result in results if result.kind == cause]
        if not differing:
            continue
        worst, *others = sorted(differing, key=lambda result: _gravity(result.difference))
        details = [_describe(worst), _sources(worst)]
        other_names = [result.name for result in others]
        if others:
            details.append(f"{len(others):,} more of {len(results):,} differ so: {formatting.some(other_names)}")
        evidence = DifferenceEvidence(
            cause=cause,
            difference=cause,
            name=worst.name,
            num_consequences=len(others),
            first_consequences=other_names[:MAX_NAMES_LISTED],
        )
        if worst.difference.metrics and math.isfinite(worst.difference.distance):
            evidence["distance"] = worst.difference.distance
        headline = f"difference in {worst.name or 'the tensor'}"
        findings.append(
            Finding.create(
                "difference", "error", headline, details=details, advice=advice, where=worst.name, evidence=evidence
            )
        )
    return findings


def _describe(result: _Result) -> str:
    metrics = result.difference.metrics
    if metrics is None:
        return f"its shape is {list(result.run.shape)}, and the reference's {list(result.reference.shape)}"
    if result.kind == "non-finite":
        return "only one of the two has a NaN or an infinity in some place"
    if result.kind == "order":
        return "it has the reference's values in another order"
    distance = result.difference.distance
    return f"their relative distance is {distance:.1e}, and two elements are up to {metrics.max_abs_error:.1e} apart"


def _sources(result: _Result) -> str | None:
    labelled = (("run", result.run.source), ("reference", result.reference.source))
    return " and ".join(f"the {label}'s is in {source}" for label, source in labelled if source)


def _unmatched_findings(unmatched: dict[str, str], num_matched: int, num_matchable: int) -> list[Finding]:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in unmatched.items():
        names_by_reason.setdefault(reason, []).append(name)
    details = [f"{reason}: {formatting.some(names)}" for reason, names in names_by_reason.items()][:MAX_NAMES_LISTED]
    advice = "map the run's names to the reference's with names"
    if num_matched < MIN_OVERLAP * num_matchable:
        headline = f"too little overlap: {num_matched:,} of {num_matchable:,} tensors have a partner"
        return [Finding.create("too_little_overlap", "error", headline, details=details, advice=advice)]
    if unmatched:
        headline = f"{formatting.count(len(unmatched), 'tensor')} could not be compared"
        return [Finding.create("not_compared", "warning", headline, details=details, where="tensors")]
    return []


def _dtype_findings(results: list[_Result]) -> list[Finding]:
    cast = [result for result in results if result.run.dtype != result.reference.dtype]
    if not cast:
        return []
    first = cast[0]
    example = f"{first.name} is {first.run.dtype}, and the reference's {first.reference.dtype}"
    headline = f"the dtype differs in {formatting.count(len(cast), 'tensor')}: {example}"
    return [Finding.create("dtype", "info", headline, where=first.name)]


def _row(result: _Result) -> dict[str, Any]:
    row: dict[str, Any] = {
        "status": "cause" if result.kind in _CAUSES else "ok",
        "difference": result.kind,
        "name": result.name,
        "reference_name": result.reference_name,
        "dtype": result.run.dtype,
        "reference_dtype": result.reference.dtype,
        "shape": result.run.shape,
        "reference_shape": result.reference.shape,
        "compared_by": "tensor",
        "distance": None if result.kind == "shape" else result.difference.distance,
        "distance_limit": result.limit,
        "factor": result.difference.factor,
    }
    if result.difference.metrics:
        row |= result.difference.metrics._asdict()
    return row
