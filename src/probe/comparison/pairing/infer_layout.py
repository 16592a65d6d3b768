"""Pairs one tensor across two parallel layouts.

Plain tensors don't say whether they are replicas, shards or partial sums. Their sizes and values tell.
"""

import itertools
from dataclasses import replace

from probe.comparison.pairing import unshard
from probe.comparison.tensor import ACTIVATION_ROLES, RecordedTensor, TensorKey, TensorPair, sketch_distance

MAX_REPLICAS_TRIED = 16


def pair_across_layouts(
    key: TensorKey,
    run: list[RecordedTensor],
    reference: list[RecordedTensor],
    *,
    splits_batch: bool,
    is_model_input: bool,
) -> list[TensorPair]:
    """Pair the tensors that all ranks and microbatches have of one key. Empty if their sizes don't fit together."""
    run_values = unshard.distinct(run)
    reference_values = unshard.distinct(reference)
    ranks = _ranks_of(run)
    is_activation = key.role in ACTIVATION_ROLES
    is_same_size = len({tensor.numel for tensor in run_values + reference_values}) == 1

    if len(run) == len(reference) == 1 or (is_same_size and len(run_values) == len(reference_values) == 1):
        return [TensorPair(key, run_values[0], reference_values[0], ranks)]
    if is_same_size and not (splits_batch and is_activation):
        return _pair_full_tensors(key, run, run_values, reference_values)

    run_shards = _with_equal_shards(run_values, len(run), reference_values)
    reference_shards = _with_equal_shards(reference_values, len(reference), run_shards)
    if _total_numel(run_shards) == _total_numel(reference_shards) or is_model_input or not is_activation:
        return [TensorPair(key, _joined(run_shards), _joined(reference_shards), ranks)]
    return []


def _pair_full_tensors(
    key: TensorKey, run: list[RecordedTensor], run_values: list[RecordedTensor], reference_values: list[RecordedTensor]
) -> list[TensorPair]:
    """Full-size tensors that differ between ranks are partial sums, or else replicas of which some are wrong."""
    may_add_up = key.role in ACTIVATION_ROLES or key.role == "grad"
    candidates = itertools.product(_candidates(run_values, may_add_up), _candidates(reference_values, may_add_up))
    closest, reference = min(candidates, key=lambda candidate: sketch_distance(*candidate))
    if closest.joined_as == "inferred sum":
        return [TensorPair(key, closest, reference, closest.ranks)]
    pairs = []
    for value in run_values:
        replicas = [tensor for tensor in run if (tensor.hash, tensor.magnitude) == (value.hash, value.magnitude)]
        pairs.append(TensorPair(key, value, reference, _ranks_of(replicas)))
    return pairs


def _candidates(values: list[RecordedTensor], may_add_up: bool) -> list[RecordedTensor]:
    """What the true value may be: one of them, or their sum."""
    candidates = values[:MAX_REPLICAS_TRIED]
    if may_add_up and len(values) > 1:
        total = unshard.summed(values)
        if total is not None:
            candidates.append(replace(total, joined_as="inferred sum"))
    return candidates


def _with_equal_shards(
    values: list[RecordedTensor], num_tensors: int, other_shards: list[RecordedTensor]
) -> list[RecordedTensor]:
    """Equal tensors are replicas, unless they are needed to make up the size, as the halves of a tensor of ones are."""
    repeats, remainder = divmod(_total_numel(other_shards), _total_numel(values))
    has_enough = repeats * len(values) <= num_tensors
    if not remainder and has_enough and values[0].numel < other_shards[0].numel:
        return values * repeats
    return values


def _ranks_of(tensors: list[RecordedTensor]) -> list[int]:
    ranks: set[int] = set()
    for tensor in tensors:
        ranks.update(tensor.ranks)
    return sorted(ranks)


def _total_numel(shards: list[RecordedTensor]) -> int:
    return sum(shard.numel for shard in shards)


def _joined(shards: list[RecordedTensor]) -> RecordedTensor:
    if len(shards) == 1:
        return shards[0]
    return unshard.pooled(shards)
