"""Follows a non-finite value back to where it first appeared: through calls, collectives, ranks and steps."""

from collections.abc import Mapping

from probe.analysis.state.collective_call import CollectiveCall, Match
from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record
from probe.checks.nonfinite.expected import ExpectedNonFinite, Predicate, SuspiciousRecords
from probe.checks.nonfinite.origin import STORED_ROLES, Origin, may_lack_inputs, origin_kind
from probe.checks.nonfinite.padding import without_padding
from probe.checks.nonfinite.unread_collectives import without_received
from probe.storage.schema import REDUCING_OPS

# Parts of the names of operators that make masks.
_FILLING = ("fill", "full", "where", "scalar_tensor", "lift_fresh", "index_put", "triu", "tril", "pad")
_UPDATE_ROLES = ("updated", "state")
_RESULT_ROLES = ("output", *_UPDATE_ROLES)
# A mask hides a good part of a tensor, and an overflow at first hits few elements.
MIN_MASKED_SHARE = 1 / 8

# The earlier records that a record came from, or else its origin.
Explained = list[Record] | Origin


class Backtracker:
    """Serves one search, since what is expected changes from step to step."""

    def __init__(self, ranks: dict[int, Rank], expected: ExpectedNonFinite, alike: Mapping[int, int]) -> None:
        """A rank in `alike` is not looked into where the one that it is like makes the same call."""
        self._alike = alike
        self._ranks = ranks
        self._expected = expected
        self._suspicious: dict[int, SuspiciousRecords] = {}
        # Both by the id of a match.
        self._sent: dict[int, list[Record]] = {}
        self._followed: set[int] = set()

    def origins(self, damage: list[Record]) -> list[Origin]:
        """The earliest origins behind the damage, with none that follows from another."""
        origins = without_padding(self._search(damage))
        if not origins:
            origins = [Origin("code", [record.rank], [record]) for record in damage]
        origins = [origin for origin in origins if not self._follows_receipt(origin)] or origins
        first_step = min(origin.record.step for origin in origins)
        earliest = without_received([origin for origin in origins if origin.record.step == first_step], self._ranks)
        return sorted(earliest, key=lambda origin: (origin.ranks, origin.record.seq))

    def _search(self, damage: list[Record]) -> list[Origin]:
        # By rank and `seq`, the record that each one led to.
        led_to: dict[tuple[int, int], Record | None] = {(record.rank, record.seq): None for record in damage}
        unexplained = list(damage)
        origins = []
        while unexplained:
            record = unexplained.pop()
            explained = self._explain(record)
            if isinstance(explained, Origin) and (first := self._of_rank(record.rank).first_of_place(record)):
                explained = [first]
            if isinstance(explained, Origin):
                link: Record | None = record
                while link is not None:
                    if not explained.path or explained.path[-1] is not link:
                        explained.path.append(link)
                    link = led_to[link.rank, link.seq]
                origins.append(self._past_mask(explained))
                continue
            for cause in explained:
                if (cause.rank, cause.seq) not in led_to:
                    led_to[cause.rank, cause.seq] = record
                    unexplained.append(cause)
        return origins

    def _of_rank(self, number: int) -> SuspiciousRecords:
        if number not in self._suspicious:
            self._suspicious[number] = SuspiciousRecords(self._ranks[number], self._expected)
        return self._suspicious[number]

    def _explain(self, record: Record) -> Explained:
        suspicious = self._of_rank(record.rank)
        if record.role in STORED_ROLES:
            return _explain_stored(record, suspicious)
        if record.role == "output" and record.kind == "collective":
            return self._explain_received(record)
        if record.role == "output" and record.kind == "op":
            return _explain_operator_output(record, suspicious)
        if cause := self._likeliest_cause(record, suspicious):
            return [cause]
        if stored := _stored_behind(record, suspicious):
            return Origin("stored", [record.rank], [stored])
        return Origin(origin_kind(record), [record.rank])

    def _likeliest_cause(self, record: Record, suspicious: SuspiciousRecords) -> Record | None:
        is_result = record.role in _RESULT_ROLES
        since_seq = record.call if is_result and record.call is not None else -1

        def is_other(earlier: Record) -> bool:
            return not (is_result and earlier.call == record.call and earlier.role in _RESULT_ROLES)

        if same := _same_tensor(record, suspicious, is_other, since_seq):
            return same
        if record.role in _UPDATE_ROLES:
            return _input_of_update(record, suspicious)
        if record.kind == "module" and record.role == "input":
            since_seq = self._enclosing_module_seq(record)

        def may_feed(earlier: Record) -> bool:
            return is_other(earlier) and _may_feed(earlier, record)

        cause = suspicious.likeliest(record, may_feed, since_seq)
        if may_lack_inputs(record, self._ranks[record.rank]) and (cause is None or cause.is_only_negative_infinity):
            earlier = suspicious.likeliest(record, may_feed, self._enclosing_module_seq(record))
            if earlier is not None and (not earlier.is_only_negative_infinity or earlier.dtype == "float16"):
                return earlier
        return cause

    def _enclosing_module_seq(self, record: Record) -> int:
        rank = self._ranks[record.rank]
        call = rank.call(record.call)
        parent = call and rank.call(call["parent"])
        return parent["seq"] if parent and parent["kind"] == "module" else -1

    def _explain_received(self, record: Record) -> Explained:
        call = self._ranks[record.rank].collective(record.call)
        if call is None:
            return Origin("code", [record.rank])
        inputs = self._inputs_sent_to(call)
        if call.op not in REDUCING_OPS and (same := [sent for sent in inputs if sent.hash == record.hash]):
            return same
        if inputs:
            # Every receiver leads to the same senders, and one of them is enough to get there.
            if id(call.match) in self._followed:
                return []
            self._followed.add(id(call.match))
            return inputs
        senders = _senders(call)
        calls = _calls_of_senders(call)
        if unseen := [number for number in senders if number not in calls or not self._was_read(calls[number])]:
            return Origin("unseen", unseen)
        if expected := [number for number, sent in calls.items() if self._of_rank(number).takes_only_expected(sent)]:
            return Origin("call", expected)
        if call.op in REDUCING_OPS:
            return Origin("reduction", senders)
        return Origin("call", [record.rank])

    def _inputs_sent_to(self, call: CollectiveCall) -> list[Record]:
        if id(call.match) not in self._sent:
            inputs = []
            for number, sent in self._followed_senders(call).items():
                inputs += self._of_rank(number).of_call(sent.seq, sent.step, "input")
            self._sent[id(call.match)] = inputs
        return self._sent[id(call.match)]

    def _followed_senders(self, call: CollectiveCall) -> Match:
        calls = _calls_of_senders(call)
        return {number: sent for number, sent in calls.items() if self._alike.get(number) not in calls}

    def _was_read(self, call: CollectiveCall) -> bool:
        step = self._ranks[call.rank].step(call.step)
        if step is None or not step.has_records:
            return False
        return "collective_values" in step.signals or any(step.having("call", call.seq))

    def _past_mask(self, origin: Origin) -> Origin:
        """A mask's -inf is not the fault. What turns it into something else is."""
        if self._is_mask(origin):
            for index, record in enumerate(origin.path):
                if not record.is_only_negative_infinity:
                    return Origin(origin_kind(record), [record.rank], origin.path[index:])
        return origin

    def _is_mask(self, origin: Origin) -> bool:
        record = origin.record
        if not record.is_only_negative_infinity or origin.kind in ("reduction", "unseen"):
            return False
        is_otherwise_zero = record.min in (0, None) and record.max in (0, None) and record.numel > 1
        if origin.kind == "stored" or is_otherwise_zero:
            return True
        if record.kind == "op" and origin.kind == "call":
            return any(word in record.name for word in _FILLING)
        if self._expected.has_history:  # a mask would have shown in those steps
            return False
        is_only_summary = record.num_zero is None
        return is_only_summary or record.num_bad >= MIN_MASKED_SHARE * record.numel > 1

    def _follows_receipt(self, origin: Origin) -> bool:
        """Whether the rank had been handed non-finite values before, in the same step."""
        record = origin.record

        def is_received(earlier: Record) -> bool:
            is_output = earlier.kind == "collective" and earlier.role == "output" and earlier.call != record.call
            return is_output and earlier.step == record.step and not earlier.is_only_negative_infinity

        return self._of_rank(record.rank).latest(record, is_received) is not None


def _explain_operator_output(record: Record, suspicious: SuspiciousRecords) -> Explained:
    inputs = suspicious.of_call(record.call, record.step, "input")
    if not inputs:
        return Origin("call", [record.rank])

    def unlikeliness(given: Record) -> tuple[bool, bool, bool]:
        return given.is_only_negative_infinity, given.hash != record.hash, not given.num_nan

    return [min(inputs, key=unlikeliness)]


def _explain_stored(record: Record, suspicious: SuspiciousRecords) -> Explained:
    def wrote_it(earlier: Record) -> bool:
        writes = earlier.kind == "collective" or (earlier.kind == "op" and earlier.name.endswith("_"))
        is_same = earlier.hash == record.hash or earlier.storage == record.storage
        return writes and earlier.role == "output" and is_same

    if writer := suspicious.latest(record, wrote_it):
        return [writer]
    if record.role == "buffer":
        # Running statistics take after the inputs of their module.
        given = suspicious.latest(record, lambda earlier: earlier.module == record.module and earlier.role == "input")
        if given is not None and given.hash != record.hash:
            return [given]
    return Origin("stored", [record.rank])


def _input_of_update(record: Record, suspicious: SuspiciousRecords) -> Record | None:
    """Its own parameter or gradient, or else any gradient, which clipping may have mixed in."""
    for given in suspicious.of_call(record.call, record.step, "grad", "parameter"):
        if given.name == record.name:
            return given
    return next(iter(suspicious.of_call(record.call, record.step, "grad")), None)


def _may_feed(earlier: Record, record: Record) -> bool:
    is_sibling = earlier.call == record.call and earlier.role == record.role
    return earlier.step == record.step and earlier.role not in STORED_ROLES and not is_sibling


def _same_tensor(record: Record, suspicious: SuspiciousRecords, fits: Predicate, since_seq: int) -> Record | None:
    def has_same_bits(earlier: Record) -> bool:
        return earlier.hash == record.hash and earlier.num_bad == record.num_bad and fits(earlier)

    def has_same_bits_and_storage(earlier: Record) -> bool:
        return has_same_bits(earlier) and earlier.storage == record.storage

    def wrote_storage(earlier: Record) -> bool:
        is_same = record.storage is not None and earlier.storage == record.storage and earlier.step == record.step
        # Masks are everywhere, and a new tensor often gets the address of one that was freed.
        may_explain = record.is_only_negative_infinity or not earlier.is_only_negative_infinity
        return is_same and may_explain and earlier.role == "output" and fits(earlier)

    for is_same_tensor in (has_same_bits_and_storage, has_same_bits, wrote_storage):
        if found := suspicious.latest(record, is_same_tensor, since_seq):
            return found
    return None


def _stored_behind(record: Record, suspicious: SuspiciousRecords) -> Record | None:
    """A parameter or buffer that was non-finite already, though its record may be a later one."""
    for stored in suspicious.of_step(record.step):
        if stored.role not in STORED_ROLES:
            continue
        if stored.hash == record.hash:
            return stored
        if stored.is_only_negative_infinity:
            continue
        was_read_for_it = stored.call == record.call
        is_held = f"{stored.module}.".startswith(f"{record.module}.") and record.role == "output"
        is_gathered = record.kind == "collective"
        if was_read_for_it or (stored.role != "buffer" and (is_held or is_gathered)):
            return stored
    return None


def _senders(call: CollectiveCall) -> list[int]:
    """The ranks whose values a call delivers."""
    if call.op == "recv":
        return [] if call.peer is None else [call.peer]
    if call.op in ("broadcast", "scatter") and call.row["root"] is not None:
        return [call.row["root"]]
    return list(call.group.members)


def _calls_of_senders(call: CollectiveCall) -> Match:
    """Those that are known."""
    return {number: call.match[number] for number in _senders(call) if number in call.match}
