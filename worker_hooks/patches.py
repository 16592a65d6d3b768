"""Changes to a framework that can all be undone."""

import gc
import itertools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        is_own, original = name in vars(owner), vars(owner).get(name)
        setattr(owner, name, replacement)

        def undo() -> None:
            # If another tool has wrapped ours meanwhile, ours stays in its chain and does nothing.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original) if is_own else delattr(owner, name)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def live_instances(*bases: type[Any]) -> list[Any]:
    """Every object of these classes. It takes tens of milliseconds."""
    classes, unvisited = set(), list(bases)
    while unvisited:
        cls = unvisited.pop()
        classes.add(id(cls))
        unvisited += type.__subclasses__(cls)
    # All in one call into C, which keeps the GIL: a thread that is building a tuple fails if that is held elsewhere.
    objects, same = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    return list(itertools.compress(objects, map(classes.__contains__, map(id, map(type, same)))))
