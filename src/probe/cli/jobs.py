"""The commands that run a training script."""

import contextlib
import functools
import os
import shlex
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from probe import _script
from probe.cli import flags, torchrun, verdicts
from probe.utils import defaults, paths
from probe.utils.errors import OptionError
from probe.utils.logs import get_logger

logger = get_logger(__name__)

_CAPTURE = (
    "level",
    "task",
    "steps",
    "ranks",
    "include",
    "exclude",
    "keep_steps",
    "first_step",
    "monitors",
    "silence",
    "as_errors",
    "webhook",
    "tensorboard",
    "prometheus",
    "config",
)


class RunScript(Exception):
    """Asks `main` to run a script outside Typer's handlers, so that its errors and exit code stay its own."""

    def __init__(self, run: Callable[[], None]) -> None:
        super().__init__()
        self.run = run


def run(
    context: typer.Context,
    script: flags.Script,
    args: flags.ScriptArgs = None,
    num_ranks: Annotated[int | None, typer.Option("--num-ranks", "-n", help="By default 8.")] = None,
    nproc_per_node: torchrun.NumPerNode = None,
    nnodes: torchrun.NumNodes = None,
    is_module: flags.IsModule = False,
    output: flags.Output = None,
    level: flags.Level = None,
    task: flags.Task = None,
    steps: flags.Steps = None,
    ranks: flags.Ranks = None,
    include: flags.Globs = None,
    exclude: flags.Globs = None,
    keep_steps: flags.KeepSteps = None,
    first_step: flags.FirstStep = None,
    monitors: flags.Monitors = None,
    silence: flags.Silence = None,
    as_errors: flags.AsErrors = None,
    webhook: flags.Webhook = None,
    tensorboard: flags.TensorBoard = None,
    prometheus: flags.Prometheus = None,
    config: flags.Config = None,
    framework: flags.Framework = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or npu.")] = "auto",
    address: Annotated[str | None, typer.Option(help="A Ray cluster's host:port.")] = None,
    resource: Annotated[list[str] | None, typer.Option(help="For each rank, as in CPU=8. May be repeated.")] = None,
    working_dir: Annotated[Path | None, typer.Option(help="A folder with the script, to copy to every host.")] = None,
    hang_timeout: Annotated[float | None, typer.Option(help="Seconds until a long wait ends the job (1800).")] = None,
    on_error: Annotated[str | None, typer.Option(help="continue (default) or stop.")] = None,
    zoom: Annotated[bool, typer.Option("--zoom", help="After an overflow, run again to name the operator.")] = False,
    standalone: torchrun.Standalone = False,
    node_rank: torchrun.NodeRank = 0,
    max_restarts: torchrun.MaxRestarts = 0,
    without_effect: torchrun.WithoutEffect = None,
) -> None:
    """Run a script on every rank, and diagnose it.

    It takes torchrun's usual flags.

    Examples:
        probe run -n 8 train.py --lr 0.1
        probe run --standalone --nproc-per-node 4 --level op -m my_package.train
    """
    from probe._run import LaunchError
    from probe.ray import launch
    from probe.worker_hooks import framework as frameworks

    torchrun.check_unsupported(node_rank, max_restarts, without_effect)
    _check_script(script, is_module, working_dir or Path())
    num_ranks = torchrun.num_ranks(num_ranks, nproc_per_node, nnodes, address)
    if not is_module:
        script = _path_for_ranks(Path(script), working_dir)
    runtime_env = None
    if working_dir:
        runtime_env = {"working_dir": str(working_dir)}
    try:
        finished = launch(
            _script.run_script,
            num_ranks,
            args=(script, args or [], is_module),
            resources_per_rank=dict(map(_parse_resource, resource or ())),
            runtime_env=runtime_env,
            output=output,
            framework=framework or frameworks.in_use(),
            device=device,
            address=address,
            hang_timeout=defaults.HANG_TIMEOUT_S if hang_timeout is None else hang_timeout,
            on_error=defaults.ON_ERROR if on_error is None else on_error,
            zoom=zoom,
            **_capture_options(context),
        )
    except LaunchError as error:
        print(error)
        raise typer.Exit(1) from None
    print(finished)
    raise typer.Exit(verdicts.exit_code(finished))


def record(
    context: typer.Context,
    script: flags.Script,
    args: flags.ScriptArgs = None,
    is_module: flags.IsModule = False,
    output: flags.Output = None,
    world: Annotated[str | None, typer.Option(help="This group of workers' name, in a job with several.")] = None,
    level: flags.Level = None,
    task: flags.Task = None,
    steps: flags.Steps = None,
    ranks: flags.Ranks = None,
    include: flags.Globs = None,
    exclude: flags.Globs = None,
    keep_steps: flags.KeepSteps = None,
    first_step: flags.FirstStep = None,
    monitors: flags.Monitors = None,
    silence: flags.Silence = None,
    as_errors: flags.AsErrors = None,
    webhook: flags.Webhook = None,
    tensorboard: flags.TensorBoard = None,
    prometheus: flags.Prometheus = None,
    config: flags.Config = None,
    framework: flags.Framework = None,
    hang_timeout: Annotated[float | None, typer.Option(help="Seconds until a long wait ends the job.")] = None,
    on_error: Annotated[str | None, typer.Option(help="continue (default) or stop.")] = None,
) -> None:
    """Record a script in this process, as under torchrun.

    The word "record" may be left out. The exit code is the script's own, unless probe is asked to stop the job.

    Examples:
        torchrun --nproc-per-node 8 -m probe train.py --lr 0.1
        probe record -o runs/a --steps 'every 10' train.py
    """
    from probe import _attach
    from probe.worker_hooks.config import check_choice, output_of
    from probe.worker_hooks.framework import FRAMEWORKS

    _check_script(script, is_module, Path())
    capture = _capture_options(context, "hang_timeout", "on_error")
    name = script if is_module else Path(script).stem
    settings = _attach.checked(output_of(output, capture) or Path("probe-runs", name), world, capture)
    if _is_first_rank():
        store = settings[0]
        logger.info("recording. For the verdict, now or later: probe check %s", shlex.quote(str(store)))
    frameworks = [check_choice("framework", framework, FRAMEWORKS)] if framework else FRAMEWORKS
    start = functools.partial(_attach.recording, *settings)
    raise RunScript(functools.partial(_script.record_script, script, args or [], is_module, frameworks, start))


def _is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def _capture_options(context: typer.Context, *more: str) -> dict[str, Any]:
    """Those that were given, so that the others can come from a configuration file."""
    options = {}
    for name in (*_CAPTURE, *more):
        value = context.params[name]
        if value not in (None, (), []):
            options[name] = value
    return options


def _check_script(script: str, is_module: bool, folder: Path) -> None:
    if is_module and not _has_module(script, folder):
        raise OptionError(f"there is no module {script!r} here. Give its dotted name, as in my_package.train.")
    if not is_module and not os.path.isfile(script):
        raise OptionError(f"{script} is not a file. Give the training script, after probe's own options.")


def _has_module(name: str, folder: Path) -> bool:
    """Only the outermost package is looked for, since importing it would run it."""
    package = name.partition(".")[0]
    if not package.isidentifier():
        return False
    return bool(PathFinder.find_spec(package, [str(folder)]) or find_spec(package))


def _path_for_ranks(script: Path, working_dir: Path | None) -> str:
    """With a working directory, each rank runs in a copy of it."""
    if working_dir is None:
        return str(script.absolute())
    folder = paths.resolved(working_dir)
    if not script.resolve().is_relative_to(folder):
        raise OptionError(f"{script} is not in {working_dir}. Give a folder that holds it as --working-dir.")
    return str(script.resolve().relative_to(folder))


def _parse_resource(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    if name:
        with contextlib.suppress(ValueError):
            return name.strip() or text, float(amount)
    raise OptionError(f"--resource can't be {text!r}. Give a name and an amount, as in CPU=8.")
