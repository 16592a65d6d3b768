"""Recording a process that something else has started."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from probe.storage import layout, manifest
from probe.storage.remote.stores import Store
from probe.utils.errors import OptionError
from probe.utils.logs import get_logger
from probe.worker_hooks import framework as frameworks
from probe.worker_hooks import session
from probe.worker_hooks.config import Capture, check_choice, output_of
from probe.worker_hooks.output.rank_output import AttachedRankOutput, RayContext

logger = get_logger(__name__)


@contextmanager
def attach(
    output: str | os.PathLike[str], *, world: str | None = None, framework: str | None = None, **capture: Any
) -> Iterator[None]:
    """Record this process into `output`, a folder or a URI that all ranks of a job share. It never ends a job.

    Enter it at the same point of the program on every rank. Read the result with `probe.open` or `probe check`.
    `world` names this rank's group of workers, in a job that has several with a default process group each.
    `framework` is "torch" or "mindspore". It is needed only where both are imported, and torch is not the one.
    """
    with recording(*checked(output_of(output, capture), world, capture), framework):
        yield


def checked(output: Any, world: Any, capture: dict[str, Any]) -> tuple[Store, str | None, Capture]:
    options = Capture.from_options(capture, ["world", "framework"])
    if world is not None and not (isinstance(world, str) and re.fullmatch(layout.WORLD_NAME, world)):
        raise OptionError(
            f"world can't be {world!r:.100}. Give a name such as 'critic': "
            "a letter, and then up to 79 letters, digits, dots, dashes or underscores."
        )
    return manifest.check_output(output, may_hold_run=True), world, options


@contextmanager
def recording(store: Store, world: str | None, capture: Capture, framework: str | None) -> Iterator[None]:
    name = frameworks.in_use() if framework is None else check_choice("framework", framework, frameworks.FRAMEWORKS)
    frameworks.check_task(name, capture)
    if frameworks.is_scheduler():
        yield
        return
    if session.current is not None:
        logger.warning(f"this process is already being recorded, so nothing is written to {store}")
        yield
        return
    started = session.Session(AttachedRankOutput(store, world, _employer()), capture, name)
    try:
        started.start()
    except OSError as error:
        raise manifest.unwritable(store, error) from None
    try:
        yield
    except BaseException as error:
        # A block that is never left, as in an actor, is closed this way when the interpreter ends.
        started.close(None if isinstance(error, GeneratorExit) else error)
        raise
    started.close()


def _employer() -> RayContext | None:
    if "ray" not in sys.modules:
        return None
    from probe.orchestrator.ray_context import current_ray_context

    return current_ray_context()
