"""Which ranks of a dump hold replicas. DDP's collectives are never dumped, so the first weights must tell."""

from collections.abc import Hashable
from typing import NamedTuple

from probe.interop.msprobe import entries
from probe.interop.msprobe.calls import model_name
from probe.interop.msprobe.entries import Entry

_STATISTICS = ("Max", "Min", "Mean", "Norm", "md5")


class Weights(NamedTuple):
    values: dict[str, Hashable]
    # Ones and zeros are equal on ranks that have nothing to do with each other.
    telling: list[str]
    is_under_ddp: bool


def weights_of(listed: list[Entry], stack_text: str) -> Weights:
    model, values, telling = model_name(listed), {}, []
    for entry in (each for each in listed if each.kind == "module" and type(each.content) is dict):
        for key, tensor in entries.tensors(entry.content.get("parameters")):
            if "placements" not in tensor:  # those speak for themselves
                values[name := ".".join(filter(None, (model, entry.name, key)))] = repr(
                    list(map(tensor.get, _STATISTICS))
                )
                telling += [name] if tensor.get("Max") != tensor.get("Min") or "Max" not in tensor else []
    return Weights(dict(values), telling, "parallel/distributed.py" in stack_text.replace("\\", "/"))


def declarations(ranks: dict[int, Weights]) -> dict[int, dict[str, object]]:
    """By rank, its `replicas` event."""
    groups: list[list[int]] = []
    for number, own in ((number, own) for number, own in ranks.items() if own.telling):
        alike = (
            group
            for group in groups
            if 2 * sum(own.values[name] == ranks[group[0]].values.get(name) for name in own.telling) >= len(own.telling)
        )
        if group := next(alike, None):
            group.append(number)
        else:
            groups.append([number])
    everyone = [number for group in groups for number in group]
    is_under_ddp = all(ranks[number].is_under_ddp for number in everyone)
    # Several groups are those of hand-made tensor or pipeline parallelism. Ranks left over from one have parted.
    if (
        is_under_ddp
        and sum(len(group) > 1 for group in groups) <= 1
        and len({tuple(ranks[n].values) for n in everyone}) == 1
    ):
        groups = [everyone]
    events: dict[int, dict[str, object]] = {}
    for group in (group for group in groups if len(group) > 1):
        first = ranks[group[0]].values
        is_equal = {name: all(ranks[each].values.get(name) == value for each in group) for name, value in first.items()}
        # Experts may be cloned from one layer, and are then meant to part.
        equal = [name for name in first if is_under_ddp or (is_equal[name] and "expert" not in name.lower())]
        by = "DistributedDataParallel" if is_under_ddp else "they began the dump equal, as where data parallelism"
        events |= {number: {"members": group, "equal": equal, "local": [], "by": by} for number in group}
    return events
