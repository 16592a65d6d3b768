"""Pairs the tensors of two checkpoints: by their names, and where files hold plain shards, by their shapes."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from probe.comparison.pairing.names import SYNONYMS
from probe.interop.checkpoints.stored_tensor import StoredTensor, concatenate

# Parts of a name that wrappers add at any depth, and those that lead to a model's own names.
_INNER_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_OUTER_WRAPPERS = ("module", "model", "state_dict", "model_state_dict", "app")

Pair = tuple[StoredTensor, StoredTensor]


def by_common_name(names: Iterable[str], rename: Callable[[str], str] = str) -> dict[str, str]:
    """By the name that both checkpoints would give a tensor, its own. Two that would be alike keep their wrappers."""
    renamed = {name: rename(name) for name in names}
    short_names = {name: _without_wrappers(new) for name, new in renamed.items()}
    counts = Counter(short_names.values())
    common: dict[str, str] = {}
    for name, short in short_names.items():
        key = short if counts[short] == 1 else renamed[name]
        while key in common:  # the rules give two tensors one name
            key += "'"
        common[key] = name
    return common


def _without_wrappers(name: str) -> str:
    *path, last = name.split(".")
    path = [part for part in path if part not in _INNER_WRAPPERS]
    return ".".join([*itertools.dropwhile(_OUTER_WRAPPERS.__contains__, path), SYNONYMS.get(last, last)])


def pairs(run: list[StoredTensor], reference: list[StoredTensor]) -> list[Pair]:
    """What to compare of one name, which may be in several files of each. Empty if their shapes don't fit."""
    run_shapes = [tensor.shape for tensor in run]
    reference_shapes = [tensor.shape for tensor in reference]
    if run_shapes == reference_shapes:
        return list(zip(run, reference, strict=True))
    if len({*run_shapes, *reference_shapes}) == 1:  # replicas
        return [(tensor, reference[0]) for tensor in run] + [(run[0], tensor) for tensor in reference[1:]]
    if len({len(shape) for shape in run_shapes + reference_shapes}) > 1:
        return []
    sizes_by_dim = zip(*run_shapes, *reference_shapes, strict=True)
    dims = [dim for dim, sizes in enumerate(sizes_by_dim) if len(set(sizes)) > 1]
    if len(dims) != 1:
        return []
    joined = concatenate(run, dims[0]), concatenate(reference, dims[0])
    return [joined] if joined[0].shape == joined[1].shape else []
