"""What a reader of the verdict should know of a run, though nothing is wrong with it."""

from . import words
from .finding import Finding
from .rank import Rank


def notices(ranks: dict[int, Rank]) -> list[Finding]:
    dumps = {number: rank.first_dump for number, rank in sorted(ranks.items()) if rank.first_dump}
    if not dumps:
        return []
    first, count = next(iter(dumps.values())), sum(rank.num_dumps for rank in ranks.values())
    where = words.place(first["name"], first["module"])
    message = f"{words.count(count, 'kernel dump')} on {words.ranks(dumps)}. The first, of {where}, is {first['path']}"
    return [Finding("kernel_dump", "info", first["step"], list(dumps), where, None, message, {"path": first["path"]})]
