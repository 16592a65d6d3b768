"""Changes to a framework that can all be undone."""

import gc
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from probe.worker_hooks.own_code import calls_the_job


class Patches:
    """Remembers how to undo each change, and undoes the last one first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute of a class or module. It may be one that the class only inherits."""
        is_inherited = name not in vars(owner)
        original = vars(owner).get(name)
        if inspect.isfunction(replacement):
            calls_the_job(replacement)
            _name_after_place(replacement, owner, name)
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

    def replace_wrapped(self, function: Any, wrap: Callable[[Any], Any]) -> None:
        """Wrap the function inside a decorated one. That stays the same object, under every name that it has."""
        original = function.__wrapped__
        (cell,) = [cell for cell in function.__closure__ if cell.cell_contents is original]
        replacement = cell.cell_contents = calls_the_job(wrap(original))

        def undo() -> None:
            if cell.cell_contents is replacement:
                cell.cell_contents = original

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _name_after_place(function: Any, owner: Any, name: str) -> None:
    """pickle stores a function as its name, which must lead back to it."""
    if inspect.ismodule(owner):
        function.__module__ = owner.__name__
        function.__qualname__ = name
    elif inspect.isclass(owner):
        function.__module__ = owner.__module__
        function.__qualname__ = f"{owner.__qualname__}.{name}"


def live_instances(*bases: type[Any]) -> list[Any]:
    """Every object of these classes. It takes tens of milliseconds."""
    return _select(itertools.starmap(gc.get_objects, [()]), _class_ids(bases))


def referrers(target: object, *bases: type[Any]) -> list[Any]:
    """The objects of these classes that hold `target`. It takes a quarter of the time of `live_instances`."""
    return _select(map(gc.get_referrers, [target]), _class_ids(bases))


def _class_ids(bases: tuple[type[Any], ...]) -> set[int]:
    class_ids = set()
    unvisited = list(bases)
    while unvisited:
        cls = unvisited.pop()
        class_ids.add(id(cls))
        unvisited += type.__subclasses__(cls)
    return class_ids


def _select(lists: Iterator[list[Any]], class_ids: set[int]) -> list[Any]:
    # The iterators are lazy, so that all runs in one call into C, which keeps the GIL. A thread that is building a
    # tuple fails if one of the collector's lists holds that tuple meanwhile.
    objects: list[Any] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, lists))
    is_instance = map(class_ids.__contains__, map(id, map(type, objects)))
    # The list holds itself by then, and would keep every object of the process alive until the next collection.
    empty: Iterator[Any] = filter(None, itertools.starmap(objects.clear, [()]))
    return list(itertools.chain(fill, itertools.compress(objects, is_instance), empty))
