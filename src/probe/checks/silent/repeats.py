"""The check for batches that come again: in each epoch, or from each worker of a loader."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, TypedDict

from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.silent.warning import warning
from probe.storage.events import DataSource, OptimizerStart
from probe.utils import formatting
from probe.utils.series import Cycle, CycleFinder, DuplicateFinder, Duplicates

# Every rank runs the same loop, and each one that is followed takes memory.
MAX_RANKS = 32
MAX_MODELS = 4


class RepeatEvidence(TypedDict):
    """Of the kind `repeated_batches`."""

    cause: Literal["order", "workers"]
    # After how many steps the values come again, or how many workers there are.
    period: int


class _Model:
    """The series of one model on one rank."""

    def __init__(self) -> None:
        # A loop may well use one batch for several updates in a row.
        self.order = CycleFinder(min_period=2)
        self.duplicates = DuplicateFinder()


class Repeats(CohortCheck):
    """An order that a loader fixes on purpose is healthy, and so is one of tensors that the job keeps."""

    def __init__(self) -> None:
        self._models: dict[int, dict[str, _Model]] = {}
        self._sources: dict[int, list[DataSource]] = defaultdict(list)

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        for rank, source in sources.items():
            if source in self._sources and len(self._sources) < MAX_RANKS:
                self._sources[rank] = list(self._sources[source])

    def update(self, step: GlobalStep) -> None:
        for number, own in self.world.cohorts.representatives(step.by_rank).items():
            if number in self._models or (len(self._models) < MAX_RANKS and own.summary.passes.trained):
                self._follow(own, self._models.setdefault(number, {}))
            if len(self._sources) < MAX_RANKS or number in self._sources:
                self._sources[number] += own.events_of(DataSource)

    def provisional(self) -> Iterator[Finding]:
        orders: dict[int, tuple[str, Cycle]] = {}
        workers: dict[int, tuple[str, Duplicates]] = {}
        for number, models in self._models.items():
            sources = self._sources.get(number, [])
            for name, model in models.items():
                duplicates = model.duplicates.found
                if duplicates and any(source.num_workers == duplicates.length for source in sources):
                    workers.setdefault(number, (name, duplicates))
                if model.order.cycle and not _is_fixed_on_purpose(sources):
                    orders.setdefault(number, (name, model.order.cycle))
        if workers:
            yield _describe_workers(workers)
        if orders:
            yield _describe_order(orders, self._sources.get(min(orders), []))

    def _follow(self, step: RankStep, models: dict[str, _Model]) -> None:
        # Another training, as in a sweep, rightly starts with the same data and seed.
        if next(step.events_of(OptimizerStart), None):
            for model in models.values():
                model.order.forget()
        for call in step.summary.passes.batches:
            if call.name not in models and len(models) < MAX_MODELS:
                models[call.name] = _Model()
            if call.name not in models:
                continue
            model = models[call.name]
            if call.inputs:
                model.order.add(call.inputs, step.number)
                model.duplicates.add(call.inputs, step.number)


def _is_fixed_on_purpose(sources: list[DataSource]) -> bool:
    """A loader that shuffles is taken for the training's. An iterable dataset may be a stream that is read again."""
    return bool(sources) and not any(source.shuffles for source in sources)


def _describe_workers(by_rank: dict[int, tuple[str, Duplicates]]) -> Finding:
    model, duplicates = min(by_rank.values(), key=lambda found: found[1].first_step)
    return warning(
        "repeated_batches",
        f"the loader's workers repeat each other's batches for {model}",
        seen=f"each batch comes {duplicates.length} times in a row, and a DataLoader has that many workers",
        why="every worker makes the same data, so an epoch is mostly duplicates",
        fix="split an IterableDataset by get_worker_info(), and seed each worker's own generators apart",
        step=duplicates.first_step,
        ranks=by_rank,
        where=f"the input of {model}",
        evidence=RepeatEvidence(cause="workers", period=duplicates.length),
    )


def _describe_order(by_rank: dict[int, tuple[str, Cycle]], sources: list[DataSource]) -> Finding:
    model, cycle = min(by_rank.values(), key=lambda found: found[1].first_step)
    seen = f"each input is bit-equal to the one {formatting.count(cycle.num_steps, 'step')} earlier"
    fix = "shuffle anew in each epoch, and seed each generator once, before the loop"
    if shuffling := [source.name for source in sources if source.shuffles]:
        seen += f", though {shuffling[0]} is meant to shuffle"
        fix = "call sampler.set_epoch(epoch) if it has that, and seed each generator once, before the loop"
    return warning(
        "repeated_batches",
        f"every epoch repeats the same batches for {model}, in the same order",
        seen=seen,
        why="samples always meet the same others, and random augmentations never change",
        fix=fix,
        step=cycle.first_step,
        ranks=by_rank,
        where=f"the input of {model}",
        evidence=RepeatEvidence(cause="order", period=cycle.num_steps),
    )
