"""Changes to a framework that can all be undone."""

import gc
import itertools
from collections.abc import Callable
from typing import Any


class Patches:
    """Remembers how to undo each change, and undoes the last one first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute of a class or module. It may be one that the class only inherits."""
        is_inherited = name not in vars(owner)
        original = vars(owner).get(name)
        setattr(owner, name, replacement)

        def undo() -> None:
            # If another tool has wrapped ours meanwhile, ours stays in its chain and does nothing.
            if vars(owner).get(name) is not replacement:
                return
            if is_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def live_instances(*bases: type[Any]) -> list[Any]:
    """Every object of these classes. It takes tens of milliseconds."""
    class_ids = set()
    unvisited = list(bases)
    while unvisited:
        cls = unvisited.pop()
        class_ids.add(id(cls))
        unvisited += type.__subclasses__(cls)
    # The iterators are lazy, so that all runs in one call into C, which keeps the GIL. A thread that is building a
    # tuple fails if the list of all objects holds that tuple meanwhile.
    all_objects = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    objects, same_objects = itertools.tee(all_objects)
    is_instance = map(class_ids.__contains__, map(id, map(type, same_objects)))
    return list(itertools.compress(objects, is_instance))
