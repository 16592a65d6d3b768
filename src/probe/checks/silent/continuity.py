"""The check that a job which goes on from trained weights also goes on with its optimizer, schedule and data."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.checks.silent import earlier_attempts
from probe.checks.silent.trainings import NUM_FIRST_BATCHES, Origin, Training, Trainings, origin_of
from probe.checks.silent.warning import warning
from probe.storage.events import OptimizerStart
from probe.storage.rules import Rule

MIN_UPDATES = 2
# A second phase of training rightly has a new optimizer, and so may a third.
MIN_REBUILDS = 3


class ContinuityEvidence(TypedDict):
    """Of the kinds that this check finds. Both are None where the earlier training is not known."""

    # None also for the same attempt.
    earlier_attempt: int | None
    earlier_step: int | None


class _Restart(NamedTuple):
    training: Training
    origin: Origin | None
    # The earlier training that began with the same weights.
    twin: Training | None


class Continuity(Check):
    """It follows the weights of the lowest rank. Where those match no recorded update, only a load can tell."""

    def __init__(self) -> None:
        self._lead: int | None = None
        self._trainings = Trainings()
        self._restarts: list[_Restart] = []
        # The ranks, by what their starts have in common.
        self._ranks: dict[tuple[object, ...], set[int]] = defaultdict(set)

    def update(self, step: GlobalStep) -> None:
        for number, own in step.by_rank.items():
            for start in own.events_of(OptimizerStart):
                self._ranks[_key(start)].add(number)
                if self._lead is None:
                    self._lead = number
                if number == self._lead:
                    self._begin(start, number)
            if number == self._lead:
                self._trainings.add(own)

    def provisional(self) -> Iterator[Finding]:
        restarts = [restart for restart in self._restarts if not _is_side_branch(restart)]
        rebuilt = [restart for restart in restarts if _is_rebuilt(restart)]
        found = [self._rebuilt(rebuilt)] if len(rebuilt) >= MIN_REBUILDS else []
        for restart in restarts:
            found += filter(None, (rule(restart) for rule in (self._weights, self._state, self._schedule, self._data)))
        yield from {finding.kind: finding for finding in reversed(found)}.values()

    def _begin(self, start: OptimizerStart, rank: int) -> None:
        earlier = self._trainings.all
        origin, twin = _match(start, earlier)
        is_first = not any(training.steps for training in earlier)
        if not earlier and start.num_updates:
            self.world.step_offset = max(0, start.num_updates - start.step)
        if is_first and self.world.stored_in:
            for trainings in earlier_attempts.trainings(*self.world.stored_in, rank):
                origin, twin = _match(start, trainings)
                if origin or twin:
                    break
        self._restarts.append(_Restart(self._trainings.begin(start), origin, twin))

    def _weights(self, restart: _Restart) -> Finding | None:
        start = restart.training.start
        twin = restart.twin
        if twin is None or twin.start.has_state or not (start.was_loaded and start.has_state):
            return None
        return self._warning(
            restart,
            "weights_not_loaded",
            f"the weights start over, while {start.update} goes on",
            seen=f"its state was loaded, and {start.parameter} has the initial values of the training before",
            why="what the weights had learnt is lost",
            fix="load the model too, and initialise nothing after that",
        )

    def _state(self, restart: _Restart) -> Finding | None:
        start = restart.training.start
        origin = restart.origin
        if origin is None or not _has_lost_state(start, origin) or not _is_resume(start, origin):
            return None
        how = "what was loaded into it had no moments" if start.was_loaded else "nothing was loaded into it"
        return self._warning(
            restart,
            "optimizer_state_lost",
            f"the optimizer state of {start.update} is lost at a resume",
            seen=f"{_goes_on(origin)}, and the optimizer starts afresh: {how}",
            why="without its moments and its count of steps, the first updates are far off and the loss leaps",
            fix="save and load the optimizer's state with the weights; "
            "for a distributed checkpoint, load into what get_optimizer_state_dict gives",
        )

    def _rebuilt(self, restarts: list[_Restart]) -> Finding:
        start = restarts[0].training.start
        return self._warning(
            restarts[0],
            "optimizer_state_lost",
            f"the optimizer state of {start.update} is lost again and again",
            seen=f"{len(restarts)} times or more, a new optimizer with the same settings has taken the weights over",
            why="its moments and its count of steps start afresh each time",
            fix="build the optimizer once, before the loop",
        )

    def _schedule(self, restart: _Restart) -> Finding | None:
        start = restart.training.start
        seen = _schedule_evidence(start, restart.origin)
        if seen is None:
            return None
        return self._warning(
            restart,
            "schedule_restarted",
            f"the learning rate schedule of {start.update} starts over at a resume",
            seen=seen,
            why="the warm-up and the decay run a second time",
            fix="save and load the scheduler's state_dict, or the number of the step, with the optimizer's",
        )

    def _data(self, restart: _Restart) -> Finding | None:
        origin = restart.origin
        batches = restart.training.first_batches
        if origin is None or not _is_resume(restart.training.start, origin) or len(set(batches)) < NUM_FIRST_BATCHES:
            return None
        if batches != origin.training.first_batches or origin.training.has_repeated_batches:
            return None
        return self._warning(
            restart,
            "data_restarted",
            "the data order starts over at a resume",
            seen=f"{_goes_on(origin)}, and its inputs repeat the same batches as at that training's start",
            why="the model sees those samples again, and the later ones less often or never",
            fix="save and load the data loader's position and random state, or skip the batches that were used",
            where="the input data",
        )

    def _warning(
        self, restart: _Restart, rule: Rule, headline: str, *, seen: str, why: str, fix: str, where: str | None = None
    ) -> Finding:
        start = restart.training.start
        origin = restart.origin
        evidence = ContinuityEvidence(earlier_attempt=None, earlier_step=None)
        if origin is not None:
            evidence = ContinuityEvidence(earlier_attempt=origin.training.attempt, earlier_step=origin.step)
        return warning(
            rule,
            headline,
            seen=seen,
            why=why,
            fix=fix,
            step=start.step,
            ranks=self._ranks[_key(start)],
            where=where or start.update,
            source=start.source,
            evidence=evidence,
        )


def _key(start: OptimizerStart) -> tuple[object, ...]:
    return start.update, start.step, start.has_state, start.was_loaded, start.is_schedule_at_start


def _match(start: OptimizerStart, trainings: list[Training]) -> tuple[Origin | None, Training | None]:
    origin = origin_of(start, trainings)
    if origin is not None and origin.num_updates >= MIN_UPDATES:
        return origin, None
    twins = [training for training in trainings if training.start.hash == start.hash]
    return None, next((twin for twin in twins if len(set(twin.hashes)) >= MIN_UPDATES), None)


def _is_side_branch(restart: _Restart) -> bool:
    """Whether a copy is trained for a while, and the training that it was taken from goes on."""
    if restart.origin is None or restart.origin.training.attempt is not None:
        return False
    return restart.origin.training.steps[-1] > restart.training.start.step


def _has_lost_state(start: OptimizerStart, origin: Origin) -> bool:
    earlier = origin.training.start
    return earlier.keeps_state and not start.has_state and start.update == earlier.update


def _is_resume(start: OptimizerStart, origin: Origin) -> bool:
    """Fine-tuning also starts from trained weights, but with other settings."""
    earlier = origin.training.start
    return start.was_loaded or (
        start.has_new_weights and (start.update, start.settings) == (earlier.update, earlier.settings)
    )


def _is_rebuilt(restart: _Restart) -> bool:
    start = restart.training.start
    origin = restart.origin
    if origin is None or _is_resume(start, origin):
        return False
    return _has_lost_state(start, origin) and start.settings == origin.training.start.settings


def _schedule_evidence(start: OptimizerStart, origin: Origin | None) -> str | None:
    """What shows that the schedule has started over, if anything does."""
    is_resumed = start.was_loaded and (start.has_state or origin is not None)
    if is_resumed and start.loaded_rate is not None:
        loaded = f"the optimizer was loaded with a learning rate of {start.loaded_rate:.3g}"
        if start.is_schedule_at_start and start.scheduled_rate not in (None, start.loaded_rate):
            return f"{loaded}, and {start.scheduler} is at its first step, with {start.scheduled_rate:.3g}"
        if origin is not None and start.rate == origin.training.start.rate != start.loaded_rate:
            return f"{loaded}, and is back at the first one of the training before"
    elif origin is not None and _is_resume(start, origin) and start.is_schedule_at_start:
        return f"{_goes_on(origin)}, and the scheduler {start.scheduler} is at its first step"
    return None


def _goes_on(origin: Origin) -> str:
    attempt = "" if origin.training.attempt is None else f" of attempt {origin.training.attempt}"
    return f"the model goes on, bit for bit, from the weights of step {origin.step}{attempt}"
