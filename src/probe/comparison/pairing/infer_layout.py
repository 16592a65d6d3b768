"""Pairs one tensor across layouts, where plain tensors don't say whether they are copies, pieces or partial sums."""

from collections.abc import Iterator
from dataclasses import replace

from probe.comparison.pairing import unshard
from probe.comparison.pairing.rank_tensors import ACTIVATION_ROLES
from probe.comparison.tensor import Key, Pair, Tensor, sketch_distance

MAX_VERSIONS_TRIED = 16


def pairs_of(key: Key, ones: list[Tensor], twos: list[Tensor], *, splits_batch: bool, is_batch: bool) -> list[Pair]:
    """`ones` are the run's and `twos` the reference's, from all ranks. Their sizes tell how they belong together."""
    mine, theirs = unshard.distinct(ones), unshard.distinct(twos)
    everyone, is_activation = sorted({rank for each in ones for rank in each.ranks}), key.role in ACTIVATION_ROLES
    is_one_size = len({each.numel for each in mine + theirs}) == 1
    if len(ones) == len(twos) == 1 or (is_one_size and len(mine) == len(theirs) == 1):
        return [Pair(key, mine[0], theirs[0], everyone)]
    if is_one_size and not (splits_batch and is_activation):
        return list(_copies_or_terms(key, ones, theirs))
    mine, theirs = _made_up(mine, ones, theirs), _made_up(theirs, twos, mine)
    if _numel(mine) == _numel(theirs) or is_batch or not is_activation:
        return [Pair(key, _as_one(mine), _as_one(theirs), everyone)]
    return []


def _copies_or_terms(key: Key, ones: list[Tensor], theirs: list[Tensor]) -> Iterator[Pair]:
    """Tensors of the full size that differ between ranks are partial sums, or else copies of which some are wrong."""
    mine = unshard.distinct(ones)
    may_add_up = key.role in (*ACTIVATION_ROLES, "grad")
    own, others = (_readings(versions, may_add_up) for versions in (mine, theirs))
    one, other = min(((a, b) for a in own for b in others), key=lambda both: sketch_distance(*both))
    if one.joined_as == "terms":
        yield Pair(key, one, other, one.ranks)
        return
    for one in mine:
        ranks = {rank for each in ones if (each.hash, each.size) == (one.hash, one.size) for rank in each.ranks}
        yield Pair(key, one, other, sorted(ranks))


def _readings(versions: list[Tensor], may_add_up: bool) -> list[Tensor]:
    total = unshard.summed(versions) if may_add_up and len(versions) > 1 else None
    return versions[:MAX_VERSIONS_TRIED] + ([replace(total, joined_as="terms")] if total else [])


def _made_up(pieces: list[Tensor], everything: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """Equal pieces are copies, unless they are needed to make up the size, as the halves of a tensor of ones are."""
    times, rest = divmod(_numel(others), _numel(pieces))
    is_needed = not rest and times * len(pieces) <= len(everything) and pieces[0].numel < others[0].numel
    return pieces * times if is_needed else pieces


def _numel(pieces: list[Tensor]) -> int:
    return sum(each.numel for each in pieces)


def _as_one(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else unshard.pooled(pieces)
