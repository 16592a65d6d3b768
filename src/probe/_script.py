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

from probe.utils.logs import get_logger
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.patches import Patches

logger = get_logger(__name__)

# Takes a framework's name, and records while its block lasts.
Start = Callable[[str], contextlib.AbstractContextManager[None]]


def run_script(path: str, args: list[str], is_module: bool) -> None:
    """Run the file, or with `is_module` the module, as `__main__` in this process."""
    _alias_main_for_multiprocessing()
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


def _alias_main_for_multiprocessing() -> None:
    """A spawned process knows the script as `__mp_main__`, and its pickles say so. Here that was still our own."""
    alias = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)


def record_script(path: str, args: list[str], is_module: bool, frameworks: Sequence[str], start: Start) -> None:
    """Recording starts once the script has imported a framework, since it may first set variables that this reads."""
    from probe.worker_hooks import framework

    not_imported = set(frameworks)
    has_started = False

    def on_import(name: str, module: ModuleType) -> None:
        nonlocal has_started
        not_imported.discard(name)
        # If one framework imports another, the outer one is the script's. Its import ends last.
        if has_started or any(sys.modules.get(other) for other in not_imported):
            return
        has_started = True
        stack.enter_context(start(name))
        if name == "torch":
            framework.load(name, "spawning").wrap_ranks(functools.partial(_as_rank, start), patches)

    with contextlib.ExitStack() as stack:
        patches = Patches()
        stack.callback(patches.undo)
        for name in frameworks:
            when_imported(name, functools.partial(on_import, name), patches)
        own_args = sys.argv[1 : len(sys.argv) - len(args)]
        _record_copies(path, is_module, own_args, patches)
        run_script(path, args, is_module)
    if not has_started:
        logger.warning(f"{path} never imported {' or '.join(frameworks)}, so nothing was recorded")


def _as_rank(start: Start, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a spawned function recorded, unless this process is a rank: what a rank starts is left alone."""
    from probe.worker_hooks import session

    if session.current is None or session.current.withdraw():
        return functools.partial(_call_recorded, start, function)
    return function


def _call_recorded(start: Start, function: Callable[..., Any], *args: Any) -> Any:
    with start("torch"):
        return function(*args)


def _record_copies(path: str, is_module: bool, own_args: list[str], patches: Patches) -> None:
    """Lightning starts the other ranks by running the script again, with LOCAL_RANK set."""
    original = subprocess.Popen.__init__
    script = ["-m", path] if is_module else [os.path.abspath(path)]
    command = [sys.executable, *script]

    @functools.wraps(original)
    def start(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        environment = kwargs.get("env") or os.environ
        is_other_rank = environment.get("LOCAL_RANK") != os.environ.get("LOCAL_RANK")
        if is_other_rank and isinstance(args, list) and args[: len(command)] == command:
            args = [sys.executable, "-m", "probe", *own_args, *args[len(command) :]]
        original(process, args, *more, **kwargs)

    patches.replace(subprocess.Popen, "__init__", start)
