"""Tells expected non-finite values, such as masks, from suspicious ones."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record, column
from probe.checks.nonfinite.padding import may_be_padding

# Names or slots may never repeat, so the places that have not been seen for longest are forgotten.
MAX_PLACES = 50_000
_IGNORED_ROLES = ("overwritten", "hyperparameter", "random_state", "replay_input")

Predicate = Callable[[Record], bool]


class ExpectedNonFinite:
    """Places that hold non-finite values in healthy steps too: masks, scratch space, marks for missing data."""

    def __init__(self, ranks: dict[int, Rank]) -> None:
        self.has_history = False
        self._ranks = ranks
        # The place that was seen last comes last.
        self._first_step: OrderedDict[Hashable, int] = OrderedDict()
        self._healthy_ranks: dict[Hashable, set[int]] = {}

    def add_healthy_step(self, records: Iterable[Record]) -> None:
        self.has_history = True
        for record in records:
            key = self._key(record)
            self._first_step.setdefault(key, record.step)
            self._first_step.move_to_end(key)
            if len(self._first_step) > MAX_PLACES:
                self._first_step.popitem(last=False)

    def set_healthy_peers(self, records: Iterable[Record]) -> None:
        """Records of the step in hand, from ranks whose loss was finite all the same."""
        self._healthy_ranks = {}
        for record in records:
            self._healthy_ranks.setdefault(self._key(record), set()).add(record.rank)

    @property
    def is_empty(self) -> bool:
        return not self._first_step and not self._healthy_ranks

    def __contains__(self, record: Record) -> bool:
        key = self._key(record)
        if self._first_step.get(key, record.step) < record.step:
            return True
        return bool(self._healthy_ranks.get(key, set()) - {record.rank})

    def _key(self, record: Record) -> Hashable:
        rank = self._ranks[record.rank]
        source = None
        if record.kind in ("op", "collective"):
            source = rank.source_of(rank.call(record.call))
        contents = (record.num_nan > 0, record.num_inf > record.num_neg_inf, record.num_bad == record.numel)
        return record.name, record.module, record.role, record.slot, contents, source, may_be_padding(record)


class SuspiciousRecords:
    """One rank's non-finite records that are not expected, in order."""

    def __init__(self, rank: Rank, expected: ExpectedNonFinite) -> None:
        self._rank = rank
        self._expected = expected
        # The records, and their `seq`s to search in.
        self._by_step: dict[RankStep, tuple[list[Record], list[int]]] = {}

    def of_step(self, number: int) -> list[Record]:
        records = []
        for step in self._steps_until(number):
            if step.number == number:
                records += self._of(step)[0]
        return records

    def of_call(self, call: int | None, last_step: int, *roles: str) -> list[Record]:
        return list(filter(self._is_suspicious, self._all_of_call(call, last_step, *roles)))

    def takes_only_expected(self, call: CollectiveCall) -> bool:
        inputs = self._all_of_call(call.seq, call.step, "input")
        return bool(inputs) and not any(map(self._is_suspicious, inputs))

    def latest(self, before: Record, fits: Predicate, since_seq: int = -1) -> Record | None:
        for step in reversed(self._steps_until(before.step)):
            records, seqs = self._of(step)
            start = bisect.bisect_left(seqs, since_seq)
            end = bisect.bisect_left(seqs, before.seq)
            for index in reversed(range(start, end)):
                if fits(records[index]):
                    return records[index]
        return None

    def likeliest(self, before: Record, fits: Predicate, since_seq: int = -1) -> Record | None:
        """The latest one that is more than a mask, if there is one."""
        found = self.latest(before, lambda record: fits(record) and not record.is_only_negative_infinity, since_seq)
        return found or self.latest(before, fits, since_seq)

    def first_of_place(self, record: Record) -> Record | None:
        """In a sample of a step's non-finite records, a repeat may lack its causes, unlike the first of its place."""
        for step in self._steps_until(record.step):
            sample = step.nonfinite_sample
            if step.number != record.step or sample is None or sample.first_skipped_seq is None:
                continue
            first_seq = sample.first_seqs.get(record.seq, record.seq)
            if sample.first_skipped_seq < record.seq and first_seq < record.seq:
                return next(filter(self._is_suspicious, step.having("seq", first_seq)), None)
        return None

    def _steps_until(self, number: int) -> list[RankStep]:
        """Later steps are never looked into: after an overflow, nearly all their records are non-finite."""
        return [step for step in self._rank.steps() if step.number <= number and step.summary.num_nonfinite]

    def _of(self, step: RankStep) -> tuple[list[Record], list[int]]:
        if step not in self._by_step:
            found = step.nonfinite
            has_expected = not self._expected.is_empty
            records = []
            seqs = []
            columns = [column(found, name) for name in ("kind", "role", "seq")]
            for record, kind, role, seq in zip(found, *columns, strict=True):
                # A replay records the batch again, after its consequences.
                if role not in _IGNORED_ROLES and kind != "batch" and not (has_expected and record in self._expected):
                    records.append(record)
                    seqs.append(seq)
            self._by_step[step] = (records, seqs)
        return self._by_step[step]

    def _is_suspicious(self, record: Record) -> bool:
        return record.role not in _IGNORED_ROLES and record not in self._expected

    def _all_of_call(self, call: int | None, last_step: int, *roles: str) -> list[Record]:
        records = []
        for step in self._steps_until(last_step):
            if step.nonfinite_sample is not None:
                records += [record for record in step.having("call", call) if record.num_bad and record.role in roles]
            elif call in column(step.nonfinite, "call"):
                records += [record for record in step.nonfinite_as(*roles) if record.call == call]
        return records
