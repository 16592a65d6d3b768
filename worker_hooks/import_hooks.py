"""Acts on a module once the job has imported it. probe imports no framework or plug-in on its own account."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from probe.worker_hooks.patches import Patches


def when_imported(name: str, then: Callable[[Any], object], patches: Patches) -> None:
    """`then` gets the module: now if it is loaded, or else once it is."""
    if name in sys.modules:
        then(sys.modules[name])
        return
    hook = AfterImport([name], lambda _: then(sys.modules[name]))
    sys.meta_path.insert(0, hook)
    patches.on_undo(lambda: sys.meta_path.remove(hook) if hook in sys.meta_path else None)


class AfterImport(importlib.abc.MetaPathFinder):
    """Of whichever of the modules comes first."""

    def __init__(self, names: Sequence[str], then: Callable[[str], object]) -> None:
        self.has_run = False
        self._names, self._then = names, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._names or self.has_run:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        spec = next(filter(None, others), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module  # another of these may have wrapped it already

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                is_first, self.has_run = not self.has_run, True
                execute(module)
                if is_first:
                    self._then(name)

            loader.exec_module = exec_module
        return spec
