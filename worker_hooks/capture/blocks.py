"""Finds the blocks of a model: the few modules whose outputs level `auto` reads at every step."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

MAX_BLOCKS = 256
MAX_DEPTH = 12
# They only hold other modules, or run them one after the other.
_CONTAINERS = {"ModuleList", "ModuleDict", "Sequential", "CellList", "CellDict", "SequentialCell"}


class ModuleTree(Protocol):
    """What a `ModuleRegistry` knows of modules."""

    def children(self, module: Any) -> Mapping[str, Any]: ...

    def wrapped(self, module: Any) -> Any: ...

    def class_of(self, module: Any) -> type: ...

    def has_parameters(self, module: Any) -> bool: ...


def find_blocks(tree: ModuleTree, model: Any) -> list[list[Any]]:
    """The outermost repeated modules, and what lies beside them. Each comes with its wrappers, which share its name."""
    blocks = _blocks_inside(tree, _with_wrappers(tree, model)[-1], depth=0)
    stride = -(-len(blocks) // MAX_BLOCKS)
    return blocks[:: max(stride, 1)]


def _blocks_inside(tree: ModuleTree, module: Any, depth: int) -> list[list[Any]]:
    children = _children_with_parameters(tree, module)
    repeated = _repeated_classes(tree, module, children)
    blocks = []
    for child in children:
        inner = child[-1]
        is_whole = tree.class_of(inner) in repeated or depth == MAX_DEPTH
        if not is_whole and (_is_container(inner) or _holds_repeats(tree, inner, depth + 1)):
            blocks += _blocks_inside(tree, inner, depth + 1)
        else:
            blocks.append(child)
    return blocks


def _holds_repeats(tree: ModuleTree, module: Any, depth: int) -> bool:
    children = _children_with_parameters(tree, module)
    if _repeated_classes(tree, module, children):
        return True
    return depth < MAX_DEPTH and any(_holds_repeats(tree, child[-1], depth + 1) for child in children)


def _repeated_classes(tree: ModuleTree, module: Any, children: list[list[Any]]) -> set[type]:
    """Only a container repeats a module. Two attributes of one class are more often an encoder and a decoder."""
    if not _is_container(module):
        return set()
    counts = Counter(tree.class_of(child[-1]) for child in children if not _is_only_a_list(child[-1]))
    return {cls for cls, count in counts.items() if count > 1}


def _children_with_parameters(tree: ModuleTree, module: Any) -> list[list[Any]]:
    return [_with_wrappers(tree, child) for child in tree.children(module).values() if tree.has_parameters(child)]


def _with_wrappers(tree: ModuleTree, module: Any) -> list[Any]:
    """The outermost wrapper comes first, and the module itself last."""
    chain = [module]
    while (inner := tree.wrapped(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _is_container(module: Any) -> bool:
    return any(cls.__name__ in _CONTAINERS for cls in type(module).__mro__)


def _is_only_a_list(module: Any) -> bool:
    """It is never called, so it can't be a block."""
    return type(module).__name__ in _CONTAINERS and "Sequential" not in type(module).__name__
