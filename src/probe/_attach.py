"""Recording a process that something else has started."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from probe.live.attached_rank import AttachedRank
from probe.storage import layout, manifest
from probe.storage.remote.stores import Store
from probe.utils import defaults
from probe.utils.errors import OptionError
from probe.utils.logs import get_logger
from probe.worker_hooks import framework as frameworks
from probe.worker_hooks import session
from probe.worker_hooks.config import Capture, check_choice, output_of
from probe.worker_hooks.output.rank_output import AttachedRankOutput, RankOutput, RayContext

if TYPE_CHECKING:
    from probe.analysis.check import Check
    from probe.analysis.finding import Finding

logger = get_logger(__name__)


# Ends the recording that `PROBE_OUTPUT` has begun in this process, if there is one.
_end_automatic: Callable[[], None] | None = None


@contextmanager
def attach(
    output: str | os.PathLike[str],
    *,
    world: str | None = None,
    framework: str | None = None,
    checks: "Sequence[Check | type[Check]]" = (),
    hang_timeout: float | None = None,
    on_error: str = defaults.ON_ERROR,
    on_finding: "Callable[[Finding], object] | None" = None,
    **capture: Any,
) -> Iterator[None]:
    """Record this process into `output`, a folder or a URI that all ranks of a job share, and log what goes wrong.

    Enter it at the same point of the program on every rank. Read the result with `probe.open` or `probe check`.

    Args:
        world: names this rank's group of workers, in a job that has several with a default process group each.
        framework: "torch" or "mindspore". It is needed only where both are imported, and torch is not the one.
        checks: your own `probe.Check`s, the same on every rank. Copies of them run in the watcher, beside rank 0.
        hang_timeout: seconds after which a wait ends the job. With it, a proven deadlock ends the job at once.
        on_error: "stop" ends all ranks at the first error, before they write another checkpoint.
        on_finding: called on rank 0 with each finding, as it is made, on a thread of probe's.
        capture: what to record: `level`, `task`, `steps`, `ranks`, `include`, `config` and more.

    Raises:
        SystemExit: the job is stopped. Without `hang_timeout` and `on_error`, it never is.
    """
    if not (on_finding is None or callable(on_finding)):
        raise OptionError(f"on_finding must be a function that takes a Finding, not {on_finding!r:.100}.")
    if hang_timeout is not None:
        capture["hang_timeout"] = hang_timeout
    if defaults.is_given(on_error):
        capture["on_error"] = on_error
    with recording(*checked(output_of(output, capture), world, capture), framework, checks, on_finding):
        yield


def checked(output: Any, world: Any, capture: dict[str, Any]) -> tuple[Store, str | None, Capture]:
    """The first arguments of `recording`. Bad ones raise before anything is written."""
    options = Capture.from_options(capture, ["world", "framework", "checks", "on_finding"])
    if world is not None and not (isinstance(world, str) and re.fullmatch(layout.WORLD_NAME, world)):
        raise OptionError(
            f"world can't be {world!r:.100}. Give a name such as 'critic': "
            "a letter, and then up to 79 letters, digits, dots, dashes or underscores."
        )
    return manifest.check_output(output, may_hold_run=True), world, options


@contextmanager
def recording(
    store: Store,
    world: str | None,
    capture: Capture,
    framework: str | None,
    checks: object = (),
    on_finding: Callable[[Any], object] | None = None,
    *,
    give_way: Callable[[], None] | None = None,
) -> Iterator[None]:
    """The block of `attach`, for the command line and `probe.msprobe` too.

    `PROBE_OUTPUT` gives `give_way`, which is called if the job goes on to ask for a recording of its own.
    """
    global _end_automatic
    if framework is None:
        framework = frameworks.in_use()
    check_choice("framework", framework, frameworks.FRAMEWORKS)
    frameworks.check_task(framework, capture)
    if on_finding is not None and not capture.live:
        raise OptionError("on_finding has no effect with live=False. Leave one of them out.")
    if frameworks.is_scheduler():
        yield
        return
    if _end_automatic is not None:
        _end_automatic()
    if session.current is not None:
        logger.warning("this process is already being recorded, so nothing is written to %s", store)
        yield
        return
    _end_automatic = give_way
    is_automatic = give_way is not None
    live = AttachedRank(store, capture, on_finding)
    attached = AttachedRankOutput(store, world, _ray_context(), is_automatic=is_automatic)
    with _with_checks(attached, store, checks, live) as output:
        started = session.Session(
            output,
            capture,
            framework,
            hang_timeout_s=capture.hang_timeout,
            orders=lambda: live.reply,
            only_if_training=is_automatic,
        )
        try:
            started.start()
        except OSError as error:
            raise manifest.unwritable(store, error) from None
        with live.around(started):
            yield


def error_that_ended_script() -> BaseException | None:
    """For an exit handler. The interpreter keeps the last error, but at an interactive prompt that ends nothing."""
    if hasattr(sys, "ps1"):
        return None
    return getattr(sys, "last_value", None)


def _with_checks(
    output: RankOutput, store: Store, checks: object, live: AttachedRank
) -> AbstractContextManager[RankOutput]:
    if checks is None or checks == () or checks == []:
        return nullcontext(output)
    # Only now, so that a rank without checks does not load the analysis.
    from probe._attach_checks import CheckedOutput

    return CheckedOutput(output, store, checks, live)


def _ray_context() -> RayContext | None:
    if "ray" not in sys.modules:
        return None
    from probe.orchestrator.ray_context import current_ray_context

    return current_ray_context()
