"""Follows a non-finite value back to where it was born: through calls, collectives, ranks and steps."""

import bisect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import Step
from probe.analysis.state.records import Record, column
from probe.storage.schema import REDUCING_OPS

# `call`: made by the record's own call. `code`: by unrecorded code before it. `stored`: found in a parameter or buffer.
# `reduction`: by adding finite values. `unseen`: on ranks that recorded nothing.
Nature = Literal["call", "code", "stored", "reduction", "unseen"]

STORED_ROLES = ("initial", "parameter", "weight", "buffer")
_IGNORED_ROLES = ("overwritten", "hyperparameter", "random_state")
_FILLING = ("fill", "full", "where", "scalar_tensor", "lift_fresh", "index_put", "triu", "tril", "pad")
# A mask hides a good part of a tensor, and an overflow at first hits few elements.
MIN_MASKED_SHARE = 1 / 8


@dataclass
class Birth:
    nature: Nature
    ranks: list[int]
    # From the first non-finite record to the damage.
    path: list[Record] = field(default_factory=list)

    @property
    def record(self) -> Record:
        return self.path[0]


class Routine:
    """Places that hold non-finite values in healthy steps too: masks, scratch space, marks for missing data."""

    def __init__(self, ranks: dict[int, Rank]) -> None:
        self._ranks = ranks
        self._first_step: dict[Hashable, int] = {}
        self._in_this_round: dict[Hashable, set[int]] = {}
        self.has_history = False

    def learn(self, records: Iterable[Record]) -> None:
        self.has_history = True
        for record in records:
            self._first_step.setdefault(self._key(record), record.step)

    def vouch(self, records: Iterable[Record]) -> None:
        """Records of this round from ranks whose loss was finite all the same."""
        self._in_this_round = {}
        for record in records:
            self._in_this_round.setdefault(self._key(record), set()).add(record.rank)

    @property
    def is_empty(self) -> bool:
        return not self._first_step and not self._in_this_round

    def __contains__(self, record: Record) -> bool:
        key = self._key(record)
        return self._first_step.get(key, record.step) < record.step or bool(
            self._in_this_round.get(key, set()) - {record.rank}
        )

    def _key(self, record: Record) -> Hashable:
        rank = self._ranks[record.rank]
        call = rank.call(record.call) if record.kind in ("op", "collective") else None
        kinds = (record.num_nan > 0, record.num_inf > record.num_neg_inf, record.num_bad == record.numel)
        return (
            record.name,
            record.module,
            record.role,
            record.slot,
            kinds,
            rank.sources.get(call["stack"]) if call else None,
        )


class Trail:
    """One rank's suspicious records, in order."""

    def __init__(self, rank: Rank, routine: Routine) -> None:
        self._rank, self._routine = rank, routine
        self._of_step: dict[Step, tuple[list[Record], list[int]]] = {}

    def of_step(self, number: int) -> list[Record]:
        return [record for step in self._steps_until(number) if step.number == number for record in self._of(step)[0]]

    def of_call(self, call: int | None, last_step: int, *roles: str) -> list[Record]:
        return [record for record in self._all_of_call(call, last_step, *roles) if self._is_suspicious(record)]

    def takes_only_routine(self, call: CollectiveCall) -> bool:
        inputs = self._all_of_call(call.seq, call.step, "input")
        return bool(inputs) and not any(map(self._is_suspicious, inputs))

    def latest(self, before: Record, fits: Callable[[Record], bool], since_seq: int = -1) -> Record | None:
        for step in reversed(self._steps_until(before.step)):
            records, seqs = self._of(step)
            for index in reversed(range(bisect.bisect_left(seqs, since_seq), bisect.bisect_left(seqs, before.seq))):
                if fits(records[index]):
                    return records[index]
        return None

    def _steps_until(self, number: int) -> list[Step]:
        """Later steps are never looked into: after an overflow, nearly all their records are non-finite."""
        return [step for step in self._rank.steps() if step.number <= number and step.digest.num_bad]

    def _of(self, step: Step) -> tuple[list[Record], list[int]]:
        if step not in self._of_step:
            lines = zip(step.bad, column(step.bad, "role"), column(step.bad, "seq"), strict=True)
            kept = [line for line in lines if line[1] not in _IGNORED_ROLES]
            kept = kept if self._routine.is_empty else [line for line in kept if line[0] not in self._routine]
            self._of_step[step] = ([line[0] for line in kept], [line[2] for line in kept])
        return self._of_step[step]

    def _is_suspicious(self, record: Record) -> bool:
        return record.role not in _IGNORED_ROLES and record not in self._routine

    def _all_of_call(self, call: int | None, last_step: int, *roles: str) -> list[Record]:
        steps = [step for step in self._steps_until(last_step) if call in column(step.bad, "call")]
        return [each for step in steps for each in step.bad_as(*roles) if each.call == call]

    def likeliest(self, before: Record, fits: Callable[[Record], bool], since_seq: int = -1) -> Record | None:
        """The latest one that is more than a mask, if there is one."""
        return self.latest(
            before, lambda each: fits(each) and not each.is_only_negative_infinity, since_seq
        ) or self.latest(before, fits, since_seq)


class Tracer:
    def __init__(self, ranks: dict[int, Rank], routine: Routine) -> None:
        self._ranks, self._routine = ranks, routine
        self._trails: dict[int, Trail] = {}
        self._sent: dict[int, list[Record]] = {}
        self._followed: set[int] = set()

    def trail(self, number: int) -> Trail:
        if number not in self._trails:
            self._trails[number] = Trail(self._ranks[number], self._routine)
        return self._trails[number]

    def births(self, damage: list[Record]) -> list[Birth]:
        """The earliest births behind the damage, with none that follows from another."""
        led_to: dict[tuple[int, int], Record | None] = {(each.rank, each.seq): None for each in damage}
        unexplained, births = list(damage), []
        while unexplained:
            record = unexplained.pop()
            explanation = self._explain(record)
            if isinstance(explanation, Birth):
                link: Record | None = record
                while link is not None:
                    if not explanation.path or explanation.path[-1] is not link:
                        explanation.path.append(link)
                    link = led_to[link.rank, link.seq]
                births.append(self._past_intended(explanation))
                continue
            for cause in explanation:
                if (cause.rank, cause.seq) not in led_to:
                    led_to[cause.rank, cause.seq] = record
                    unexplained.append(cause)
        births = births or [Birth("code", [each.rank], [each]) for each in damage]
        births = [birth for birth in births if not self._follows_receipt(birth)] or births
        first_step = min(birth.record.step for birth in births)
        earliest = [birth for birth in births if birth.record.step == first_step]
        return sorted(earliest, key=lambda birth: (birth.ranks, birth.record.seq))

    def _explain(self, record: Record) -> list[Record] | Birth:
        trail = self.trail(record.rank)
        if record.role in STORED_ROLES:
            return self._explain_stored(record, trail)
        if record.role == "output" and record.kind == "collective":
            operation = self._ranks[record.rank].operation(record.call)
            return self._explain_received(record, operation) if operation else Birth("code", [record.rank])
        if record.role == "output" and record.kind == "op":
            inputs = trail.of_call(record.call, record.step, "input")
            ranked = sorted(
                inputs, key=lambda each: (each.is_only_negative_infinity, each.hash != record.hash, not each.num_nan)
            )
            return ranked[:1] or Birth("call", [record.rank])
        is_result = record.role in ("output", "updated", "state")
        since_seq = record.call if is_result and record.call is not None else -1

        def is_other(each: Record) -> bool:
            return not (is_result and each.call == record.call and each.role in ("output", "updated", "state"))

        cause = self._same_tensor(record, trail, is_other, since_seq)
        if cause is None and record.role in ("updated", "state"):
            own = [
                each
                for each in trail.of_call(record.call, record.step, "grad", "parameter")
                if each.name == record.name
            ]
            cause = next(iter(own or trail.of_call(record.call, record.step, "grad")), None)
        elif cause is None:
            if record.kind == "module" and record.role == "input":
                since_seq = self._enclosing_module_seq(record)
            cause = trail.likeliest(record, lambda each: is_other(each) and self._may_feed(each, record), since_seq)
        if cause is not None:
            return [cause]
        stored = self._stored_behind(record, trail)
        return Birth("stored", [record.rank], [stored]) if stored else Birth(nature_of(record), [record.rank])

    @staticmethod
    def _may_feed(earlier: Record, record: Record) -> bool:
        is_sibling = earlier.call == record.call and earlier.role == record.role
        return earlier.step == record.step and earlier.role not in STORED_ROLES and not is_sibling

    @staticmethod
    def _same_tensor(record: Record, trail: Trail, fits: Callable[[Record], bool], since_seq: int) -> Record | None:
        def has_same_bits(each: Record) -> bool:
            return each.hash == record.hash and each.num_bad == record.num_bad and fits(each)

        def wrote_storage(each: Record) -> bool:
            is_same = record.storage is not None and each.storage == record.storage and each.step == record.step
            return is_same and each.role == "output" and fits(each)

        return (
            trail.latest(record, lambda each: has_same_bits(each) and each.storage == record.storage, since_seq)
            or trail.latest(record, has_same_bits, since_seq)
            or trail.latest(record, wrote_storage, since_seq)
        )

    def _enclosing_module_seq(self, record: Record) -> int:
        rank = self._ranks[record.rank]
        call = rank.call(record.call)
        parent = call and rank.call(call["parent"])
        return parent["seq"] if parent and parent["kind"] == "module" else -1

    @staticmethod
    def _stored_behind(record: Record, trail: Trail) -> Record | None:
        """A parameter or buffer that was non-finite already, though its record may be a later one."""
        for each in trail.of_step(record.step):
            if each.role in STORED_ROLES:
                is_held = f"{each.module}.".startswith(f"{record.module}.") and record.role == "output"
                is_weight = each.role != "buffer" and not each.is_only_negative_infinity
                was_read_for_it = each.call == record.call and not each.is_only_negative_infinity
                is_gathered = record.kind == "collective" and is_weight
                if each.hash == record.hash or was_read_for_it or (is_held and is_weight) or is_gathered:
                    return each
        return None

    def _explain_stored(self, record: Record, trail: Trail) -> list[Record] | Birth:
        def wrote_it(each: Record) -> bool:
            writes = each.kind == "collective" or (each.kind == "op" and each.name.endswith("_"))
            return writes and each.role == "output" and (each.hash == record.hash or each.storage == record.storage)

        cause = trail.latest(record, wrote_it)
        if cause is None and record.role == "buffer":
            # Running statistics take after the inputs of their module.
            cause = trail.latest(record, lambda each: each.module == record.module and each.role == "input")
            if cause is not None and cause.hash == record.hash:
                cause = None
        return [cause] if cause else Birth("stored", [record.rank])

    def _explain_received(self, record: Record, operation: CollectiveCall) -> list[Record] | Birth:
        if (inputs := self._sent.get(id(operation.match))) is None:
            sent = (
                self.trail(number).of_call(call.seq, call.step, "input")
                for number, call in _senders(operation)[1].items()
            )
            inputs = self._sent[id(operation.match)] = [each for records in sent for each in records]
        if same := operation.op not in REDUCING_OPS and [each for each in inputs if each.hash == record.hash]:
            return same
        if inputs:
            # Every receiver leads to the same senders, and one of them is enough to get there.
            is_new = id(operation.match) not in self._followed
            self._followed.add(id(operation.match))
            return inputs if is_new else []
        senders, calls = _senders(operation)
        unseen = [number for number in senders if number not in calls or not self._is_recorded(calls[number])]
        if unseen:
            return Birth("unseen", unseen)
        routine = [number for number, call in calls.items() if self.trail(number).takes_only_routine(call)]
        if routine:
            return Birth("call", routine)
        return Birth("reduction", senders) if operation.op in REDUCING_OPS else Birth("call", [record.rank])

    def _is_recorded(self, operation: CollectiveCall) -> bool:
        step = self._ranks[operation.rank].step(operation.step)
        return step is not None and step.has_records

    def _past_intended(self, birth: Birth) -> Birth:
        """A mask's -inf is not the fault. What turns it into something else is."""
        if not self._is_mask(birth):
            return birth
        for index, record in enumerate(birth.path):
            if not record.is_only_negative_infinity:
                return Birth(nature_of(record), [record.rank], birth.path[index:])
        return birth

    def _is_mask(self, birth: Birth) -> bool:
        record = birth.record
        if not record.is_only_negative_infinity or birth.nature in ("reduction", "unseen"):
            return False
        if birth.nature == "stored" or (record.min in (0, None) and record.max in (0, None) and record.numel > 1):
            return True
        if record.kind == "op" and birth.nature == "call":
            return any(word in record.name for word in _FILLING)
        return not self._routine.has_history and (
            record.num_zero is None or record.num_bad >= MIN_MASKED_SHARE * record.numel > 1
        )

    def _follows_receipt(self, birth: Birth) -> bool:
        """Whether the rank had been handed non-finite values before, in the same step."""
        record = birth.record

        def is_received(each: Record) -> bool:
            is_output = each.kind == "collective" and each.role == "output" and each.call != record.call
            return is_output and each.step == record.step and not each.is_only_negative_infinity

        return self.trail(record.rank).latest(record, is_received) is not None


def nature_of(record: Record) -> Nature:
    return "call" if record.role in ("output", "updated", "state", "grad_input", "local_grad") else "code"


def _senders(operation: CollectiveCall) -> tuple[list[int], dict[int, CollectiveCall]]:
    """The ranks whose values a call delivers, and those of their calls that are known."""
    if operation.op == "recv":
        senders = [] if operation.peer is None else [operation.peer]
    elif operation.op in ("broadcast", "scatter") and operation.row["root"] is not None:
        senders = [operation.row["root"]]
    else:
        senders = list(operation.group.members)
    return senders, {number: operation.match[number] for number in senders if number in operation.match}
