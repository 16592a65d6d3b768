"""Finds where the training code of a process ends, and how: there is no block around it."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Protocol

from probe._automatic.inference import InferenceTrigger
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.patches import Patches


class OpenRecording(Protocol):
    """What `recording.Recording` offers."""

    # The one that it began on.
    thread: int

    def end(self, error: BaseException | None) -> None: ...

    def set_busy(self) -> None: ...

    def set_idle(self, error: BaseException | None) -> None: ...


current: OpenRecording | None = None
# While the process has not begun to train.
inference: InferenceTrigger | None = None
is_installed = False
# Of an actor with `async` methods. They all run on the thread of its event loop.
_num_open_coroutines = 0


def install() -> None:
    """For good. The end of the main script is the recording's own business."""
    global is_installed
    is_installed = True
    patches = Patches()
    for name, patch in (
        ("multiprocessing.process", _patch_processes),
        ("ray._private.function_manager", _patch_ray_workers),
        ("ray.train.v2._internal.execution.worker_group.thread_runner", _patch_ray_train),
    ):
        when_imported(name, functools.partial(_unless_changed, patch, patches), patches)


def _unless_changed(patch: Callable[[Any, Patches], None], patches: Patches, module: Any) -> None:
    """These are no public names, and an import must not fail over one."""
    try:
        patch(module, patches)
    except AttributeError:
        return


def _ending_with(function: Callable[..., Any]) -> Callable[..., Any]:
    """A recording that begins inside the function ends with it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        before = current
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            # torch's `spawn` turns an error into an exit code.
            is_passed_on = isinstance(error, SystemExit) and error.code == 1
            _end_unless(before, (error.__context__ if is_passed_on else None) or error)
            raise
        _end_unless(before, None)
        return result

    return call


def _end_unless(before: OpenRecording | None, error: BaseException | None) -> None:
    if current is not None and current is not before and current.thread == threading.get_ident():
        current.end(error)


def _patch_processes(module: Any, patches: Patches) -> None:
    """A forked child runs no exit handlers, and a spawned one does not keep its error for them."""
    original = module.BaseProcess._bootstrap

    @functools.wraps(original)
    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        process.run = _ending_with(process.run)
        return original(process, *args, **kwargs)

    patches.replace(module.BaseProcess, "_bootstrap", bootstrap)


def _patch_ray_train(module: Any, patches: Patches) -> None:
    original = module.ThreadRunner.run

    @functools.wraps(original)
    def run(runner: Any, target: Callable[[], Any]) -> Any:
        return original(runner, _ending_with(target))

    patches.replace(module.ThreadRunner, "run", run)


def _patch_ray_workers(module: Any, patches: Patches) -> None:
    """A task's recording ends with the task. An actor's goes on from call to call, until Ray ends the actor."""
    manager = module.FunctionActorManager
    get_info = manager.get_execution_info
    make_executor = manager._make_actor_method_executor

    @functools.wraps(get_info)
    def get_execution_info(self: Any, job: Any, descriptor: Any) -> Any:
        info = get_info(self, job, descriptor)
        if descriptor.is_actor_method() or not _is_plain(info.function):
            return info
        return info._replace(function=_ending_with(_screening(info.function, info.function_name)))

    @functools.wraps(make_executor)
    def make_actor_method_executor(self: Any, *args: Any, **kwargs: Any) -> Any:
        executor = make_executor(self, *args, **kwargs)
        name = getattr(executor.method, "__qualname__", "a method")
        if inspect.iscoroutinefunction(executor.method):
            return _idle_after_coroutine(executor, name)
        return _idle_after(_screening(executor, name)) if _is_plain(executor.method) else executor

    patches.replace(manager, "get_execution_info", get_execution_info)
    patches.replace(manager, "_make_actor_method_executor", make_actor_method_executor)


def _screening(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A reward function may have no model, so its result is all that shows a NaN."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if inference is not None:
            inference.screen_result(name, (args, kwargs), result)
        return result

    return call


def _is_plain(function: Any) -> bool:
    """Whether its work is done when it returns."""
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return not any(is_kind(function) for is_kind in kinds)


def _idle_after(executor: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(executor)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _busy():
            return executor(*args, **kwargs)

    return call


def _idle_after_coroutine(executor: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The executor is a plain function, which returns the method's coroutine."""

    async def awaited(coroutine: Coroutine[Any, Any, Any], arguments: Any) -> Any:
        global _num_open_coroutines
        with _busy():
            _num_open_coroutines += 1
            try:
                result = await coroutine
            finally:
                _num_open_coroutines -= 1
        if inference is not None:
            inference.screen_result(name, arguments, result)
        return result

    @functools.wraps(executor)
    def call(*args: Any, **kwargs: Any) -> Any:
        return awaited(executor(*args, **kwargs), (args, kwargs))

    return call


@contextlib.contextmanager
def _busy() -> Iterator[None]:
    if recording := _on_this_thread():
        recording.set_busy()
    error = None
    try:
        yield
    except Exception as raised:
        error = raised
        raise
    finally:
        if (recording := _on_this_thread()) and not _num_open_coroutines:
            recording.set_idle(error)


def _on_this_thread() -> OpenRecording | None:
    return current if current is not None and current.thread == threading.get_ident() else None
