"""Runs an unmodified script as `python train.py` would."""

import contextlib
import functools
import importlib.machinery
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from probe.worker_hooks.import_hooks import AfterImport
from probe.worker_hooks.patches import Patches

# Takes a framework's name, and records while its block lasts.
Start = Callable[[str], contextlib.AbstractContextManager[None]]


def run_script(path: str, args: list[str], is_module: bool) -> None:
    if is_module:
        sys.argv = [path, *args]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(path, run_name="__main__", alter_sys=True)
        return
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is not on this host. Put it on a shared file system, or use --working-dir")
    sys.argv = [path, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # runpy would make argv[0] and __file__ the same, and take the module away before exit handlers run.
    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=loader.path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))


def record_script(path: str, args: list[str], is_module: bool, frameworks: Sequence[str], start: Start) -> None:
    """Recording starts once the script has imported a framework, since it may first set variables that this reads."""
    from probe.worker_hooks import framework

    def on_import(name: str) -> None:
        stack.enter_context(start(name))
        if name == "torch":
            framework.load(name, "spawning").wrap_ranks(functools.partial(_as_rank, start), patches)

    with contextlib.ExitStack() as stack:
        patches, hook = Patches(), AfterImport(frameworks, on_import)
        stack.callback(patches.undo)
        sys.meta_path.insert(0, hook)
        _record_copies(path, is_module, sys.argv[1 : len(sys.argv) - len(args)], patches)
        run_script(path, args, is_module)
    if not hook.has_run:
        print(f"probe: {path} never imported {' or '.join(frameworks)}, so nothing was recorded", file=sys.stderr)


def _as_rank(start: Start, function: Callable[..., Any]) -> Callable[..., Any]:
    """What a rank starts is a helper, and is left alone."""
    from probe.worker_hooks import session

    is_launcher = session.current is None or session.current.withdraw()
    return functools.partial(_call_recorded, start, function) if is_launcher else function


def _call_recorded(start: Start, function: Callable[..., Any], *args: Any) -> Any:
    with start("torch"):
        return function(*args)


def _record_copies(path: str, is_module: bool, own_args: list[str], patches: Patches) -> None:
    """Lightning starts the other ranks by running the script again, with LOCAL_RANK set."""
    original, first = (
        subprocess.Popen.__init__,
        [sys.executable, *(["-m", path] if is_module else [os.path.abspath(path)])],
    )

    @functools.wraps(original)
    def start(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        is_other_rank = (kwargs.get("env") or os.environ).get("LOCAL_RANK") != os.environ.get("LOCAL_RANK")
        if is_other_rank and isinstance(args, list) and args[: len(first)] == first:
            args = [sys.executable, "-m", "probe", *own_args, *args[len(first) :]]
        original(process, args, *more, **kwargs)

    patches.replace(subprocess.Popen, "__init__", start)
