"""What a reader of the verdict should know of a run, though nothing is wrong with it."""

from probe.analysis.finding import Finding
from probe.analysis.state.rank import Rank
from probe.utils import formatting

MAX_REMARKS = 3


def notices(ranks: dict[int, Rank]) -> list[Finding]:
    remarks = dict.fromkeys(
        note["message"] for rank in ranks.values() for note in rank.notes if note["kind"] == "remark"
    )
    texts = [*list(remarks)[:MAX_REMARKS], *_limits_of_import(ranks)]
    return [*_kernel_dumps(ranks), *(Finding("imported", "info", None, [], "dump", None, text) for text in texts)]


def _limits_of_import(ranks: dict[int, Rank]) -> list[str]:
    tool = next((rank.manifest.imported_from for rank in ranks.values() if rank.manifest.imported_from), None)
    if tool is None:
        return []
    unseen = ["a hang or a crash", "the collectives inside DDP, FSDP and DTensor"]
    if not any(rank.is_monitored for rank in ranks.values()):
        unseen.append("what an update did")
        if len(ranks) > 1 and not any(row["parameters"] for rank in ranks.values() for row in rank.modules.values()):
            unseen.append("whether replicas agree (that needs level L0 or mix)")
    return [f"{tool}'s files can't show {'; '.join(unseen)}"]


def _kernel_dumps(ranks: dict[int, Rank]) -> list[Finding]:
    dumps = {number: rank.first_dump for number, rank in sorted(ranks.items()) if rank.first_dump}
    if not dumps:
        return []
    first, count = next(iter(dumps.values())), sum(rank.num_dumps for rank in ranks.values())
    where = formatting.place(first["name"], first["module"])
    message = f"{formatting.count(count, 'kernel dump')} on {formatting.ranks(dumps)}. The first, of {where}, is {first['path']}"
    return [Finding("kernel_dump", "info", first["step"], list(dumps), where, None, message, {"path": first["path"]})]
