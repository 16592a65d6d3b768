"""Lines the processes of a run up by weight version."""

import bisect

import pyarrow as pa

from probe.checks.weight_sync import workers
from probe.checks.weight_sync.rounds import Round
from probe.checks.weight_sync.state import WeightState
from probe.storage.schema import WEIGHT_VERSIONS
from probe.storage.weights.entries import Holder


def table(state: WeightState) -> pa.Table:
    """The view `weight_versions`."""
    rows = []
    for trained in state.trained:
        holder = state.holders[trained.first_log]
        for moment in trained.moments:
            own = Round(moment.time_ns, moment.step, moment.number, moment.number, moment.step, False)
            rows.append(_row(holder, "trainer", trained.name, trained.name, own))
    for copy in state.copies:
        if (best := copy.best) is not None:
            for holder in map(state.holders.__getitem__, copy.logs.values()):
                rows += [_row(holder, "copy", copy.model, best.trained.name, own) for own in best.rounds]
    return pa.Table.from_pylist(rows, WEIGHT_VERSIONS).sort_by("time_ns")


def round_of_rank(state: WeightState, world: str, rank: int, step: int) -> Round | None:
    """The weights that a rank which trains nothing ran on in one of its own steps."""
    for copy in state.copies:
        holders = [state.holders[log] for log in copy.logs.values()]
        if copy.best is not None and any(_is_rollout_rank(holder, world, rank) for holder in holders):
            rounds = copy.best.rounds
            index = bisect.bisect_right(rounds, step, key=lambda round_: round_.own_step or 0)
            return rounds[index - 1] if index else None
    return None


def _is_rollout_rank(holder: Holder, world: str, rank: int) -> bool:
    return (holder.world, holder.rank) == (world, rank) and not holder.is_trainer


def _row(holder: Holder, role: str, model: str, trained_model: str, round_: Round) -> dict[str, object]:
    return {
        "time_ns": round_.time_ns,
        "role": role,
        "worker": workers.name_of(holder),
        "world": holder.world,
        "rank": holder.rank,
        "model": model,
        "step": round_.own_step,
        "trained_model": trained_model,
        "version": round_.version,
        "trainer_step": round_.trainer_step,
        "lag": None if round_.version is None else round_.lag,
        "is_flawed": round_.is_flawed,
    }
