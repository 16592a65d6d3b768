"""Why replicas parted, and which ranks are to blame."""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.alignment.voting import camps, minority, proper_part
from probe.analysis.ingest.rank_updates import Row, first_seq
from probe.analysis.state.rank_step import Step
from probe.checks.replicas.snapshots import Sighting
from probe.utils import formatting

# A cause earlier in this list brings on the later ones, in other parameters of the same step.
CAUSES = ("start", "outside", "unrecorded", "skip", "loss scale", "hyperparameter", "gradient", "optimizer")
_NAMES = {"lr": "learning rate"}


@dataclass
class Parting:
    sightings: list[Sighting]
    basis: str
    cause: str
    why: str
    advice: str
    # The ranks that the cause itself points to, for when the versions have no majority.
    pointed_to: list[int]
    detail: str | None = None

    @property
    def versions(self) -> list[list[int]]:
        return camps({each.copy.rank: each.after for each in self.sightings})

    @property
    def culprits(self) -> list[int]:
        versions = {each.copy.rank: each.after for each in self.sightings}
        return minority(versions) or proper_part(self.pointed_to, versions) or sorted(versions)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(each.copy.name for each in self.sightings))

    @property
    def step(self) -> int:
        own = next(each for each in self.sightings if each.copy.rank == self.culprits[0])
        return own.copy.first.step if self.cause == "start" else own.step.number


def update_call(sighting: Sighting) -> Row | None:
    record = sighting.record("updated", "parameter")
    return sighting.step.call(record.call) if record else None


def explain(sightings: list[Sighting], basis: str, was_equal: bool, steps: Round) -> Parting:
    def parting(cause: str, why: str, advice: str, pointed_to: list[int], detail: str | None = None) -> Parting:
        return Parting(sightings, basis, cause, why, advice, pointed_to, detail)

    by_rank = {each.copy.rank: each for each in sightings}
    if len({each.before for each in sightings} - {None}) > 1:
        changed = [rank for rank, each in by_rank.items() if each.previous not in (None, each.before)]
        if not was_equal and len({each.copy.first.hash for each in sightings}) > 1:
            if _first_step(sightings[0].step) == min(each.copy.first.step for each in sightings):
                advice = "seed every rank alike before building the model, or broadcast the weights from one rank"
                return parting("start", "they were different from the start", advice, [])
        elif changed:
            why = f"{formatting.ranks(changed)} changed it outside the optimizer, between two updates"
            advice = "look for code that writes weights on some ranks only; if there is none, test that rank's memory"
            return parting("outside", why, advice, changed)
        if was_equal and sightings[0].step.rank.manifest.imported_from:
            why = "they were equal in the step before, so an update since has parted them; the dump does not have it"
            return parting("unrecorded", why, "record the job with probe, which sees gradients and updates", [])
        why = "they already differed before this step's update; the steps before were not recorded or not compared"
        return parting("unrecorded", why, "record the earlier steps too", [])
    skipped = [rank for rank, each in by_rank.items() if each.updated is None]
    if skipped:
        by_scaler = by_rank[skipped[0]].step.ended_by == "skip"
        why = f"{formatting.ranks(skipped)} skipped the update{', as its loss scaler decided' * by_scaler}"
        why += ", and the others applied it"
        return parting("skip", why, "decide on skipping together: all-reduce the flag that it depends on", skipped)
    scales = {rank: each.step.loss_scale for rank, each in by_rank.items()}
    if len(set(scales.values())) > 1:
        why = f"the loss scale differs: {_listed(scales)}"
        everyone: dict[int, Hashable] = {rank: step.loss_scale for rank, step in steps.items()}
        advice = "keep one scale on all ranks: all-reduce the overflow flag, and restore the scaler everywhere"
        return parting(
            "loss scale", why, advice, [rank for rank in minority(everyone) if rank in by_rank], "loss scale"
        )
    settings = {rank: _hyperparameters(each.step, update_call(each)) for rank, each in by_rank.items()}
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        values: dict[int, Hashable] = {rank: each.get(key) for rank, each in settings.items()}
        if len(set(values.values())) > 1 and (
            None not in values.values() or len(set(map(len, settings.values()))) == 1
        ):
            label = _NAMES.get(key[1], key[1])
            everyone = {rank: _hyperparameters(step, _first_update(step)).get(key) for rank, step in steps.items()}
            advice = "compute it from values that all ranks share, and step the scheduler on every rank"
            pointed_to = [rank for rank in minority(everyone) if rank in by_rank]
            detail = f"{label}, param_groups[{key[0]}][{key[1]!r}]"
            return parting("hyperparameter", f"the {label} differs: {_listed(values)}", advice, pointed_to, detail)
    if len({each.grad for each in sightings}) > 1:
        return parting("gradient", *_about_gradients(by_rank), [])
    why = "weights, gradients and hyperparameters were equal, so the optimizer's state or its arithmetic differs"
    return parting(
        "optimizer", why, "restore the optimizer's state on every rank, and seed any randomness in it alike", []
    )


def _about_gradients(by_rank: dict[int, Sighting]) -> tuple[str, str]:
    local = {rank: _local_gradient(each) for rank, each in by_rank.items()}
    if None not in local.values() and len(set(local.values())) == 1:
        why = "backward gave every rank the same gradient, but it was then changed differently, as clipping would"
        return why, "apply the same clipping and scaling to this gradient on every rank"
    unreduced = [rank for rank, each in by_rank.items() if each.grad == local[rank]]
    if unreduced:
        why = f"{formatting.ranks(unreduced)} applied a local gradient that no all_reduce had synchronised"
        return why, "call the DDP wrapper and not its .module, leave no_sync before the last backward, or all-reduce it"
    return "the applied gradients differ", "all-reduce this gradient, and treat it alike on every rank afterwards"


def _local_gradient(sighting: Sighting) -> int | None:
    found = [each.hash for each in sighting.step.having("name", sighting.copy.name) if each.role == "local_grad"]
    return found[-1] if found else None


def _first_step(step: Step) -> int:
    return step.rank.manifest.config.get("first_step", 0)


def _first_update(step: Step) -> Row | None:
    return step.call(first_seq(step.calls, "kind", "update"))


def _hyperparameters(step: Step, call: Row | None) -> dict[tuple[int, str], Any]:
    if call is None or not call["arguments"]:
        return {}
    tensors = {
        record.slot: record.max for record in step.having("role", "hyperparameter") if record.call == call["seq"]
    }
    return {
        (index, key): tensors.get(f"{index}.{key}", json.dumps(value))
        for index, group in enumerate(json.loads(call["arguments"]))
        for key, value in group.items()
    }


def _listed(values: dict[int, Any]) -> str:
    return "; ".join(f"{values[camp[0]]} on {formatting.ranks(camp)}" for camp in camps(values)[:4])
