"""Which collective calls a long step holds on to. All are matched and compared as they come, kept or not."""

from collections.abc import Collection, Hashable

from probe.analysis.state.collective_call import CollectiveCall, Group

# Up to this many in a step are all kept.
MAX_CALLS = 10_000
# At the step's start, and at its end.
NUM_AT_EACH_END = 2_500
MAX_LATE = 1_000
# Of those that wait for a peer's rows, or for their completion.
MAX_UNSETTLED = 50_000


def kept(calls: list[CollectiveCall], backward_seq: int | None, nonfinite_seqs: Collection[int]) -> set[CollectiveCall]:
    """Besides the first and the last: those that align steps, show who waited, or carried a non-finite value."""
    first_of_kind: dict[Hashable, CollectiveCall] = {}
    longest: dict[Group, CollectiveCall] = {}
    for call in calls:
        is_after_backward = backward_seq is not None and call.seq > backward_seq
        first_of_kind.setdefault((call.group, call.op, call.row["phase"], is_after_backward), call)
        if call.row["group_seq"] and call.duration_s > longest.setdefault(call.group, call).duration_s:
            longest[call.group] = call
    late = [call for call in calls if call.after_stall]
    unsettled = [call for call in calls if not call.is_settled]
    return {
        *calls[:NUM_AT_EACH_END],
        *calls[-NUM_AT_EACH_END:],
        *first_of_kind.values(),
        *longest.values(),
        *late[:MAX_LATE],
        *unsettled[-MAX_UNSETTLED:],
        *(call for call in calls if call.seq in nonfinite_seqs),
    }
