"""Recording a process that something else has started."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from probe.storage import layout, manifest
from probe.storage.remote.stores import Store
from probe.utils.errors import OptionError
from probe.utils.logs import get_logger
from probe.worker_hooks import framework as frameworks
from probe.worker_hooks import session
from probe.worker_hooks.config import Capture, check_choice, output_of
from probe.worker_hooks.output.rank_output import AttachedRankOutput, RankOutput, RayContext

if TYPE_CHECKING:
    from probe.analysis.check import Check

logger = get_logger(__name__)


@contextmanager
def attach(
    output: str | os.PathLike[str],
    *,
    world: str | None = None,
    framework: str | None = None,
    checks: "Sequence[Check | type[Check]]" = (),
    **capture: Any,
) -> Iterator[None]:
    """Record this process into `output`, a folder or a URI that all ranks of a job share. It never ends a job.

    Enter it at the same point of the program on every rank. Read the result with `probe.open` or `probe check`.

    Args:
        world: names this rank's group of workers, in a job that has several with a default process group each.
        framework: "torch" or "mindspore". It is needed only where both are imported, and torch is not the one.
        checks: your own `probe.Check`s, the same on every rank. The last rank to leave the block runs them.
        capture: what to record: `level`, `task`, `steps`, `ranks`, `include`, `config` and more.
    """
    with recording(*checked(output_of(output, capture), world, capture), framework, checks):
        yield


def checked(output: Any, world: Any, capture: dict[str, Any]) -> tuple[Store, str | None, Capture]:
    """The first arguments of `recording`. Bad ones raise before anything is written."""
    options = Capture.from_options(capture, ["world", "framework", "checks"])
    if world is not None and not (isinstance(world, str) and re.fullmatch(layout.WORLD_NAME, world)):
        raise OptionError(
            f"world can't be {world!r:.100}. Give a name such as 'critic': "
            "a letter, and then up to 79 letters, digits, dots, dashes or underscores."
        )
    return manifest.check_output(output, may_hold_run=True), world, options


@contextmanager
def recording(
    store: Store, world: str | None, capture: Capture, framework: str | None, checks: object = ()
) -> Iterator[None]:
    """The block of `attach`, for the command line and `probe.msprobe` too."""
    if framework is None:
        framework = frameworks.in_use()
    check_choice("framework", framework, frameworks.FRAMEWORKS)
    frameworks.check_task(framework, capture)
    if frameworks.is_scheduler():
        yield
        return
    if session.current is not None:
        logger.warning("this process is already being recorded, so nothing is written to %s", store)
        yield
        return
    with _with_checks(AttachedRankOutput(store, world, _ray_context()), store, checks) as output:
        started = session.Session(output, capture, framework)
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


def _with_checks(output: RankOutput, store: Store, checks: object) -> AbstractContextManager[RankOutput]:
    if checks is None or checks == () or checks == []:
        return nullcontext(output)
    # Only now, so that a rank without checks does not load the analysis.
    from probe._attach_checks import CheckedOutput

    return CheckedOutput(output, store, checks)


def _ray_context() -> RayContext | None:
    if "ray" not in sys.modules:
        return None
    from probe.orchestrator.ray_context import current_ray_context

    return current_ray_context()
