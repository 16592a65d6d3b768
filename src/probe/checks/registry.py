"""The list of built-in checks, and the diagnosis that runs them."""

import functools
import pkgutil
from collections.abc import Sequence

from probe.analysis import offline
from probe.analysis.check import Check, name_of
from probe.analysis.diagnosis import Diagnosis, Verdict
from probe.analysis.rule_options import NO_OPTIONS, RuleOptions
from probe.checks import stored_results, user_checks
from probe.checks.silent import earlier_attempts
from probe.checks.silent.continuity import Continuity
from probe.storage.reader.stored_run import StoredRun

# `Crashes`, `Observed`, `KeptEqual` and `Masks` look at what those before them have found. Otherwise the order only
# breaks ties.
BUILT_IN = (
    "collectives.hangs:Hangs",
    "collectives.mismatches:Mismatches",
    "crashes:Crashes",
    "nonfinite.overflow:Overflows",
    "training.spikes:Spikes",
    "training.outliers:Outliers",
    "training.attention_collapse:AttentionCollapse",
    "silent.learning:Learning",
    "silent.frozen:FrozenWeights",
    "silent.accumulation:Accumulations",
    "silent.continuity:Continuity",
    "silent.same_batches:SameBatches",
    "silent.repeats:Repeats",
    "silent.observed:Observed",
    "self_check:SelfCheckResults",
    "replicas.divergence:Divergences",
    "replicas.kept_equal:KeptEqual",
    "silent.masks:Masks",
    "recompute:Recomputes",
    "nonfinite.headroom:Headroom",
    "collectives.stragglers:Stragglers",
    "collectives.delays:Delays",
    "collectives.unmatched_calls:UnmatchedCalls",
    "coverage:MissingRecords",
    "unmatched_patterns:UnmatchedPatterns",
    "info:KernelDumps",
    "info:ImportLimits",
)


def built_in_checks() -> list[Check]:
    """New ones, for one world."""
    return [pkgutil.resolve_name(f"{__package__}.{name}")() for name in BUILT_IN]


def new_diagnosis(from_user: Sequence[Check] = ()) -> Diagnosis:
    """For a live job."""
    return Diagnosis(built_in_checks(), from_user)


def judge_run(run: StoredRun, from_user: Sequence[Check] = (), rules: RuleOptions = NO_OPTIONS) -> dict[str, Verdict]:
    """By world. What the job's own checks have found stands, unless a check of the same name is given again."""
    names = set(map(name_of, from_user))
    verdicts = {}
    for world, ranks in run.worlds.items():
        stored = stored_results.read(run.store, stored_results.folder_of(run.attempt, world), except_for=names)
        own = user_checks.copies(from_user) if len(run.worlds) > 1 else from_user
        built_in = built_in_checks()
        for check in built_in:
            if isinstance(check, Continuity):
                check.earlier_attempts = functools.partial(earlier_attempts.trainings, run, world)
        verdicts[world] = offline.judge(ranks, Diagnosis([*built_in, *stored], own, rules))
    return verdicts
