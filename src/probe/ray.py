"""`probe.ray.launch`. Importing this module does not import Ray."""

import contextlib
import dataclasses
import datetime
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probe import _export
from probe._run import LaunchError, Run
from probe.analysis.check import Check
from probe.analysis.finding import Finding, findings_table
from probe.checks import stored_results, user_checks
from probe.checks.nonfinite import zoom as zoom_analysis
from probe.live.notifier import Notifier
from probe.live.outlets import Outlets
from probe.report import text
from probe.storage import layout, manifest
from probe.storage.parquet import parts
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Store
from probe.utils import defaults, limits
from probe.utils.errors import OptionError, ProbeError
from probe.utils.logs import get_logger
from probe.worker_hooks import framework as frameworks
from probe.worker_hooks.capture.communication import describe_error
from probe.worker_hooks.config import Capture, check_choice, output_of

if TYPE_CHECKING:
    from probe.orchestrator.launcher import Launched

__all__ = ["launch"]

logger = get_logger(__name__)

# About 8 GB of records. The end of a job does not wait for more to be read.
MAX_SEGMENTS_DRAWN = 2000


def launch(
    train_fn: Callable[..., Any],
    num_ranks: int = 8,
    *,
    args: Sequence[Any] = (),
    output: str | os.PathLike[str] | None = None,
    framework: str = "torch",
    device: str = "auto",
    address: str | None = None,
    resources_per_rank: Mapping[str, float] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    hang_timeout: float | None = defaults.HANG_TIMEOUT_S,
    on_error: str = defaults.ON_ERROR,
    on_finding: Callable[[Finding], object] | None = None,
    zoom: bool | Mapping[str, Any] = False,
    checks: Sequence[Check | type[Check]] = (),
    **capture: Any,
) -> Run:
    """Run `train_fn(*args)` on every rank, with the default process group ready, and diagnose it.

    Args:
        output: a new or empty folder for the run, or a URI such as s3://bucket/run. By default one below `probe-runs/`.
        framework: "torch" or "mindspore".
        device: "cpu", "cuda" or "npu". "auto" takes the accelerator that the cluster has.
        address: a Ray cluster's. Without one: the Ray in use or in RAY_ADDRESS, or else a private one.
        resources_per_rank: what Ray reserves for each rank besides its device, as in `{"CPU": 8}`.
        runtime_env: Ray's, for the ranks. `{"working_dir": "."}` takes your code to hosts that lack it.
        hang_timeout: seconds after which a wait that is no proven deadlock ends the job.
        on_error: "continue", or "stop" to end all ranks at the first error.
        on_finding: called in this process with each finding, as it is made.
        zoom: after an overflow, run `train_fn` a second time to name the operator and save its tensors.
            `{"args": ..., "first_step": ...}` lets that run resume from a checkpoint.
        checks: your own `probe.Check`s. Copies of them run in the coordinator, while the job trains.
        capture: what to record: `level`, `task`, `steps`, `ranks`, `include`, `config` and more.

    Raises:
        LaunchError: a rank raised, died or hung. Numerical findings alone never raise.
    """
    options = Capture.from_options(capture, inspect.signature(launch).parameters)
    output = output_of(output, capture)
    # A file of options may set these two, where the arguments are left as they are.
    if not defaults.is_given(hang_timeout) and options.hang_timeout is not None:
        hang_timeout = options.hang_timeout
    if not defaults.is_given(on_error):
        on_error = options.on_error
    for name, value in (("num_ranks", num_ranks), ("hang_timeout", hang_timeout), ("resources", resources_per_rank)):
        limits.check_size(name, value)
    store = manifest.check_output(_default_output() if output is None else output, may_hold_run=False)
    # Only now, since these import Ray.
    from probe.orchestrator import cluster, job
    from probe.orchestrator.launcher import Launcher
    from probe.orchestrator.zoom import second_run

    if not (on_finding is None or callable(on_finding)):
        raise OptionError(f"on_finding must be a function that takes a Finding, not {on_finding!r}.")
    if not (address is None or isinstance(address, str)):
        raise OptionError(f"address must be text such as 'head:6379', not {address!r}.")
    first = job.Job(
        num_ranks=job.check_num_ranks(num_ranks),
        pickled_call=job.pickle_call(train_fn, args),
        store=store,
        framework=job.check_framework(framework, options),
        device=check_choice("device", device, job.DEVICES),
        hang_timeout_s=job.check_hang_timeout(hang_timeout),
        stops_on_error=check_choice("on_error", on_error, ("continue", "stop")) == "stop",
        capture=options,
        resources=job.check_resources(resources_per_rank),
    )
    frameworks.check_device(first.framework, first.device)
    job.check_ranks(options, first.num_ranks)
    zoom_options = job.check_zoom(zoom)
    zoom_call = None
    if zoom_options and "args" in zoom_options:
        zoom_call = job.pickle_call(train_fn, zoom_options["args"])
    own_checks = user_checks.validated(checks)
    pickled_checks = job.pickle_checks(own_checks)

    with (
        cluster.connected(address, job.check_runtime_env(runtime_env)) as actor_options,
        contextlib.closing(Outlets(options, str(store))) as outlets,
    ):
        notifier = Notifier(on_finding, outlets)
        first = dataclasses.replace(first, actor_options=actor_options)
        launched = Launcher(first, notifier, pickled_checks).run()
        run = _run_of(first.store, launched, own_checks)
        _store_check_results(run)
        notifier.catch_up(run.findings)
        overflow = zoom_analysis.first_overflow(run.findings)
        if zoom_options is not None and overflow is not None:
            second = second_run(first, overflow, zoom_call, zoom_options)
            zoomed = _run_of(second.store, Launcher(second, None).run())
            run.findings = zoom_analysis.merge(run.findings, zoomed.findings)
    _write_outputs(run, with_tensorboard=bool(options.monitors))
    if launched.has_failed:
        raise LaunchError(text.failure(run.findings, str(run)), run)
    return run


def _default_output() -> Path:
    """A new folder below `probe-runs/`, named after the time."""
    stem = Path("probe-runs", datetime.datetime.now().strftime("%m%d-%H%M%S"))
    path = stem
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def _run_of(store: Store, launched: "Launched", checks: Sequence[Check] = ()) -> Run:
    """A store that has gone away must not cost the job its results."""
    run = Run(StoredRun(store, may_be_unreachable=True), launched.results, checks)
    if launched.verdict is not None:
        run._verdicts = {layout.DEFAULT_WORLD: launched.verdict}
    return run


def _store_check_results(run: Run) -> None:
    for world, verdict in run._verdicts.items():
        if verdict.user_results:
            try:
                stored_results.write(run._stored.store, stored_results.folder_of(0, world), verdict.user_results)
            except OSError as error:
                logger.warning("what the checks found is not stored in the run: %s", describe_error(error))


def _write_outputs(run: Run, *, with_tensorboard: bool) -> None:
    """All of these can be made again from the tables, and the job's results matter more."""
    with contextlib.suppress(OSError):
        run._stored.store.write(layout.findings_path(0), parts.encode_table(findings_table(run.findings)))
    if with_tensorboard:
        with contextlib.suppress(OSError, ProbeError):
            _export.store_tensorboard(run)
    try:
        run._write_report(None, MAX_SEGMENTS_DRAWN)
    except Exception as error:
        logger.warning("no report was written: %s", describe_error(error))
