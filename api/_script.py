"""Runs an unmodified script as `python train.py` would."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


def run_script(path: str, args: list[str]) -> None:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is not on this host. Put it on a shared file system, or use --working-dir")
    sys.argv = [path, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # runpy would make argv[0] and __file__ the same, and take the module away before exit handlers run.
    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=loader.path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))


def record_script(
    path: str,
    args: list[str],
    frameworks: Sequence[str],
    start: Callable[[str], contextlib.AbstractContextManager[None]],
) -> None:
    """Recording starts once the script has imported a framework, since it may first set variables that this reads."""
    with contextlib.ExitStack() as stack:
        hook = AfterImport(frameworks, lambda name: stack.enter_context(start(name)))
        sys.meta_path.insert(0, hook)
        run_script(path, args)
    if not hook.has_run:
        print(f"probe: {path} never imported {' or '.join(frameworks)}, so nothing was recorded", file=sys.stderr)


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
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                is_first, self.has_run = not self.has_run, True
                execute(module)
                if is_first:
                    self._then(name)

            loader.exec_module = exec_module
        return spec
