"""The list of built-in checks, and the diagnosis that runs them."""

import pkgutil
import time
from collections.abc import Sequence

from probe.analysis import offline, saved_state
from probe.analysis.aggregation.spread_feeder import SpreadFeeder, is_large
from probe.analysis.check import Check, name_of
from probe.analysis.diagnosis import Diagnosis, Verdict
from probe.analysis.feeder import Feeder
from probe.analysis.rule_options import NO_OPTIONS, RuleOptions
from probe.checks import stored_results, user_checks
from probe.storage.reader.stored_run import StoredRun
from probe.utils.workers import LocalCores, Pool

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


def new_diagnosis(from_user: Sequence[Check] = (), min_ranks_for_cohorts: int | None = None) -> Diagnosis:
    return Diagnosis(built_in_checks(), from_user, min_ranks_for_cohorts)


def feeder_of(
    run: StoredRun, world: str, from_user: Sequence[Check] = (), *, resumes: bool, pool: Pool | None = None
) -> Feeder:
    """With `resumes`, it goes on from a saved state if there is one. The user's checks have none."""
    ranks = run.worlds[world]
    feeder = saved_state.load(run, world) if resumes and not from_user else None
    if feeder is None and pool is not None and is_large(ranks):
        feeder = SpreadFeeder(new_diagnosis(from_user), ranks)
    feeder = feeder or Feeder(new_diagnosis(from_user))
    if isinstance(feeder, SpreadFeeder) and pool is not None:
        feeder.pool = pool
    feeder.diagnosis.world.stored_in = (run, world)
    return feeder


def judge_run(
    run: StoredRun,
    from_user: Sequence[Check] = (),
    rules: RuleOptions = NO_OPTIONS,
    *,
    resumes: bool = False,
    pool: Pool | None = None,
) -> dict[str, Verdict]:
    """By world. What the job's own checks have found stands, unless a check of the same name is given again."""
    verdicts = {}
    for world in run.worlds:
        own = user_checks.copies(from_user) if len(run.worlds) > 1 else from_user
        feeder = feeder_of(run, world, own, resumes=resumes, pool=pool or LocalCores())
        verdicts[world] = final_verdict(run, world, feeder, own, rules, saves=resumes and not own)
    return verdicts


def final_verdict(
    run: StoredRun, world: str, feeder: Feeder, from_user: Sequence[Check], rules: RuleOptions, *, saves: bool
) -> Verdict:
    """Feed the rest. `from_user` are the checks that the feeder has."""
    started_s = time.monotonic()

    def before_finish() -> None:
        if saves and time.monotonic() - started_s >= saved_state.MIN_WORK_S:
            saved_state.save(run, world, feeder)
        folder = stored_results.folder_of(run.attempt, world)
        feeder.diagnosis.add_built_in(stored_results.read(run.store, folder, except_for=set(map(name_of, from_user))))

    feeder.diagnosis.rules = rules
    return offline.judge_rest(run.worlds[world], feeder, before_finish)
