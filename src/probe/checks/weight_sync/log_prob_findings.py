"""Words a gap in log-probabilities, and tells stale weights from different arithmetic by the weight logs."""

import bisect
from typing import Literal, TypedDict

from probe.analysis.finding import Finding, Severity
from probe.checks.weight_sync import workers
from probe.checks.weight_sync.comparison import Comparison
from probe.checks.weight_sync.log_probs import MAX_ROUNDING, Gap
from probe.checks.weight_sync.state import WeightState
from probe.utils import formatting

RULE = "log_probs_differ"
# Of the mean gap. If a shift by one token leaves less, the two are misaligned.
MAX_SHARE_AFTER_SHIFT = 0.25

Cause = Literal["misaligned", "weights", "lag", "arithmetic", "unknown", "not finite"]

_EXPLANATIONS: dict[Cause, tuple[str, str]] = {
    "misaligned": (
        "they agree if one side is moved by one token",
        "give both the log-probability of the same sampled token at each position",
    ),
    "weights": (
        "the rollout did not run on the trainer's weights, so this need be no difference in arithmetic",
        "mend the weight sync first",
    ),
    "lag": (
        "the rollouts are meant to lag behind the trainer, which may explain it",
        "to judge the arithmetic, compare at the first step, or right after a sync",
    ),
    "arithmetic": (
        "the rollout ran on the trainer's own weights, so the two compute differently",
        "compare temperature, top-k and top-p, masks and positions, the dtype of the logits, and the experts' routing",
    ),
    "unknown": (
        "no rollout worker's weights were compared with the trainer's, so they may be stale",
        "record the rollout workers into the same run, to tell stale weights from different arithmetic",
    ),
    "not finite": ("they are left out of the gap", "check the mask, and whether the engine has filtered those tokens"),
}


class LogProbEvidence(TypedDict):
    """Of the kind `log_probs_differ`."""

    cause: Cause
    worker: workers.Worker
    num_tokens: int
    mean_gap: float
    max_gap: float
    kl: float
    usual_gap: float | None


def findings(state: WeightState, comparisons: list[Comparison], faulty_steps: set[int | None]) -> list[Finding]:
    """`comparisons` are those of the rollout workers. `faulty_steps` have a finding about a sync."""
    history = state.log_probs
    by_cause: dict[Cause, Gap] = {}
    for gap in history.gaps:
        by_cause.setdefault(_cause(state, gap, comparisons, faulty_steps), gap)
    if history.first_nonfinite is not None:
        by_cause["not finite"] = history.first_nonfinite
    if by_cause or not history.num_tokens:
        return [_finding(state, gap, cause, comparisons) for cause, gap in by_cause.items()]
    headline = f"log-probabilities agree within rounding in {formatting.count(history.num_tokens, 'token')}"
    detail = f"the largest mean gap of a call was {history.largest_mean_gap:.2g}"
    return [Finding.create("log_probs", "info", headline, details=[detail], where="log-probabilities")]


def _cause(state: WeightState, gap: Gap, comparisons: list[Comparison], faulty_steps: set[int | None]) -> Cause:
    entry = gap.entry
    if entry.num_tokens > 1 and 0 < entry.mean_gap * MAX_SHARE_AFTER_SHIFT > min(entry.shifted_gaps):
        return "misaligned"
    causes = {_cause_on(state, own, entry.time_ns, faulty_steps) for own in comparisons}
    in_order: tuple[Cause, ...] = ("weights", "lag", "unknown", "arithmetic")
    return next((cause for cause in in_order if cause in causes), "unknown")


def _cause_on(state: WeightState, comparison: Comparison, time_ns: int, faulty_steps: set[int | None]) -> Cause | None:
    """None if the worker had not run yet."""
    index = bisect.bisect_right(comparison.rounds, time_ns, key=lambda round_: round_.time_ns)
    if not index:
        return None
    round_ = comparison.rounds[index - 1]
    has_finding = any(step is not None and step <= round_.trainer_step for step in faulty_steps)
    if round_.is_flawed or (round_.lag and has_finding):
        return "weights"
    if round_.version is None:
        return "unknown"
    # Later calls may be about the same tokens, with values that were computed before the updates.
    times_ns = state.log_probs.times_ns
    first_call_ns = times_ns[min(bisect.bisect_left(times_ns, round_.time_ns), len(times_ns) - 1)]
    trainer_version = comparison.trained.moment_at(first_call_ns).number
    if trainer_version > round_.version or (trainer_version and comparison.lag.is_asynchronous):
        return "lag" if comparison.lag.num_syncs else "weights"
    return "arithmetic"


def _finding(state: WeightState, gap: Gap, cause: Cause, comparisons: list[Comparison]) -> Finding:
    entry = gap.entry
    holder = state.holders[gap.log]
    trained = comparisons[0].trained if comparisons else next(iter(state.trained), None)
    step = None if trained is None else trained.moment_at(entry.time_ns).step
    when = "" if step is None else f" at step {step}"
    if cause == "not finite":
        headline = f"log-probabilities{when} are not finite in {formatting.count(entry.num_nonfinite, 'token')}"
        sizes = None
    else:
        headline = f"log-probabilities{when} differ between trainer and rollout by {entry.mean_gap:.2g} a token"
        usual = f"rounding stays below {MAX_ROUNDING:g}" if gap.usual is None else f"before, it was {gap.usual:.2g}"
        sizes = (
            f"{usual}. Of {formatting.count(entry.num_tokens, 'token')} the worst is off by {entry.max_gap:.2g}, "
            f"the means are {entry.trainer_mean:.3g} and {entry.rollout_mean:.3g}, and KL is {entry.kl:.2g}"
        )
    explanation, advice = _EXPLANATIONS[cause]
    severity: Severity = "info" if cause == "lag" else "warning"
    return Finding.create(
        "log_probs" if cause == "lag" else RULE,
        severity,
        formatting.place(headline, formatting.line(entry.source)),
        details=[sizes, explanation],
        advice=advice if cause == "lag" else f'{advice}. If it is meant: silence="{RULE}", or --silence {RULE}',
        step=step,
        ranks=workers.ranks_of([holder]),
        where="log-probabilities",
        source=entry.source,
        evidence=LogProbEvidence(
            cause=cause,
            worker=workers.evidence_of(holder),
            num_tokens=entry.num_tokens,
            mean_gap=entry.mean_gap,
            max_gap=entry.max_gap,
            kl=entry.kl,
            usual_gap=gap.usual,
        ),
    )
