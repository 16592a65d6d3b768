"""Runs an unmodified script as `python train.py` would."""

import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from .worker_hooks.imports import AfterImport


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
