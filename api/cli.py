"""The command line. It exits with 0 if no error was found, 1 if one was, and 2 if it could not run."""

import dataclasses
import functools
import importlib
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from . import _script
from .storage.errors import OptionError, ProbeError

app = typer.Typer(
    help="Find the rank, step and operation where a distributed training went wrong.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="The folder or URI of a run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Attempt = Annotated[int | None, typer.Option(help="Which start of a restarted job. By default the latest.")]
Script = Annotated[Path, typer.Argument(help="The training script, which every rank runs.")]
ScriptArgs = Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")]
Output = Annotated[str | None, typer.Option("--output", "-o", help="A folder or URI for the run.")]
Level = Annotated[str | None, typer.Option(help="step, module (default) or op.")]
Task = Annotated[
    str | None, typer.Option(help="statistics (default), tensor, overflow, structure, self_check or kernel.")
]
Steps = Annotated[str | None, typer.Option(help="As in 3, 4-6, 100- or 'every 10'.")]
Ranks = Annotated[str | None, typer.Option(help="As in 0,4-6.")]
Globs = Annotated[list[str] | None, typer.Option(help="A glob on names. May be repeated.")]
KeepSteps = Annotated[int | None, typer.Option(help="Store values of only the last N steps, and those around trouble.")]
Monitors = Annotated[int | None, typer.Option(metavar="N", help="Take the monitors' series at every N-th step.")]
Framework = Annotated[str | None, typer.Option(help="torch or mindspore. By default the one at hand.")]
Config = Annotated[Path | None, typer.Option(help="A TOML, YAML or JSON file of capture options.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"probe {metadata.version('rankprobe')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Script,
    args: ScriptArgs = None,
    num_ranks: Annotated[int, typer.Option("--num-ranks", "-n")] = 8,
    output: Output = None,
    level: Level = None,
    task: Task = None,
    steps: Steps = None,
    ranks: Ranks = None,
    include: Globs = None,
    exclude: Globs = None,
    keep_steps: KeepSteps = None,
    monitors: Monitors = None,
    config: Config = None,
    framework: Framework = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or npu.")] = "auto",
    address: Annotated[str | None, typer.Option(help="A Ray cluster's host:port.")] = None,
    resource: Annotated[list[str] | None, typer.Option(help="For each rank, as in CPU=8. May be repeated.")] = None,
    working_dir: Annotated[Path | None, typer.Option(help="A folder with the script, to copy to every host.")] = None,
    hang_timeout: Annotated[float, typer.Option(help="Seconds until a long wait ends the job.")] = 1800,
    on_error: Annotated[str, typer.Option(help="continue or stop.")] = "continue",
    zoom: Annotated[bool, typer.Option("--zoom", help="After an overflow, run again to name the operator.")] = False,
) -> None:
    """Run a script on every rank and diagnose it: probe run -n 8 train.py --lr 0.1"""
    from ._run import LaunchError
    from .ray import launch
    from .worker_hooks import framework as frameworks

    path = _checked(script).absolute()
    if working_dir is not None:
        if not path.resolve().is_relative_to(working_dir.resolve()):
            raise OptionError(f"{script} is not in {working_dir}. Give a folder that holds it as --working-dir.")
        path = path.resolve().relative_to(working_dir.resolve())
    capture = _given(level=level, task=task, steps=steps, ranks=ranks, include=include, exclude=exclude)
    capture |= _given(keep_steps=keep_steps, monitors=monitors, config=config)
    try:
        finished = launch(
            _script.run_script,
            num_ranks,
            args=(str(path), args or []),
            resources_per_rank=dict(map(_resource, resource or ())),
            runtime_env={"working_dir": str(working_dir)} if working_dir else None,
            output=output,
            framework=framework or frameworks.in_use(),
            device=device,
            address=address,
            hang_timeout=hang_timeout,
            on_error=on_error,
            zoom=zoom,
            **capture,
        )
    except LaunchError as error:
        print(error)
        raise typer.Exit(1) from None
    print(finished)
    raise typer.Exit(0 if finished.ok else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    script: Script,
    args: ScriptArgs = None,
    output: Output = None,
    world: Annotated[str | None, typer.Option(help="This group of workers' name, in a job with several.")] = None,
    level: Level = None,
    task: Task = None,
    steps: Steps = None,
    ranks: Ranks = None,
    include: Globs = None,
    exclude: Globs = None,
    keep_steps: KeepSteps = None,
    monitors: Monitors = None,
    config: Config = None,
    framework: Framework = None,
) -> None:
    """Record a script in this process. The word may be left out: torchrun --nproc-per-node 8 -m probe train.py"""
    from . import _attach
    from .worker_hooks.config import check_choice, output_of
    from .worker_hooks.framework import FRAMEWORKS

    capture = _given(level=level, task=task, steps=steps, ranks=ranks, include=include, exclude=exclude)
    capture |= _given(keep_steps=keep_steps, monitors=monitors, config=config)
    settings = _attach.checked(output_of(output, capture) or Path("probe-runs", _checked(script).stem), world, capture)
    if os.environ.get("RANK", "0") == "0":
        print(
            f"probe: recording. For the verdict, now or later: probe check {shlex.quote(str(settings[0]))}",
            file=sys.stderr,
        )
    names = [check_choice("framework", framework, FRAMEWORKS)] if framework else FRAMEWORKS
    start = functools.partial(_attach.recording, *settings)
    raise _HandOver(functools.partial(_script.record_script, str(_checked(script)), args or [], names, start))


class _HandOver(Exception):
    """The script runs outside the command line's handlers, so that its errors and exit code stay its own."""


def _checked(script: Path) -> Path:
    if not script.is_file():
        raise OptionError(f"{script} is not a file. Give the training script, after probe's own options.")
    return script


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    try:
        return name.strip() or text, float(amount if name else "")
    except ValueError:
        raise OptionError(f"--resource can't be {text!r}. Give a name and an amount, as in CPU=8.") from None


@app.command()
def check(path: RunPath, as_json: AsJson = False, attempt: Attempt = None) -> None:
    """Diagnose a finished, crashed or running run from its files."""
    from . import _run
    from .analysis.diagnosis import collect_garbage_rarely
    from .report import text

    collect_garbage_rarely()
    opened = _run.open(path, attempt=attempt)
    print(text.as_json(opened.findings) if as_json else opened)
    raise typer.Exit(0 if opened.ok else 1)


@app.command()
def compare(
    path: RunPath,
    reference: Annotated[str, typer.Argument(help="The run that is known to be good.")],
    as_json: AsJson = False,
    names: Annotated[Path | None, typer.Option(help="A file that maps the run's names to the reference's.")] = None,
    steps: Steps = None,
    noise: Annotated[str | None, typer.Option(help="A second healthy run, which sets the noise floor.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .parquet, .csv or .xlsx for the table.")
    ] = None,
) -> None:
    """Find the first place where a run differs from a reference by more than rounding."""
    from . import _compare
    from .analysis.diagnosis import collect_garbage_rarely
    from .report import export, text

    collect_garbage_rarely()
    target = output and export.checked(output)
    compared = _compare.compare(path, reference, names=names, steps=steps, noise=noise)
    print(text.as_json(compared.findings) if as_json else compared)
    if target:
        compared.export(target)
    raise typer.Exit(0 if compared.ok else 1)


@app.command()
def replay(
    path: RunPath,
    as_json: AsJson = False,
    attempt: Attempt = None,
    modules: Annotated[list[str] | None, typer.Option("--import", help="A module that defines the operator.")] = None,
) -> None:
    """Run the operator that overflowed, or that the self-check suspects, again on its saved inputs."""
    from . import _replay, _run
    from .report import text

    sys.path.insert(0, "") if modules else None
    for module in modules or ():
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise OptionError(f"can't import {module}: {error}. Give its dotted name, as in my_package.ops.") from None
    replayed = _replay.replay(_run.open(path, attempt=attempt))
    print(json.dumps(dataclasses.asdict(replayed), indent=2) if as_json else text.printable(str(replayed)))
    raise typer.Exit(1)


@app.command()
def export(
    path: RunPath,
    form: Annotated[str, typer.Option("--format", help="msprobe or tensorboard.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    ranks: Ranks = None,
    attempt: Attempt = None,
) -> None:
    """Write a run for another tool: probe export runs/a --format tensorboard -o boards/a"""
    from . import _export, _run
    from .worker_hooks.config import Capture, check_choice

    writers: dict[str, Callable[..., object]] = {"msprobe": _export.to_msprobe, "tensorboard": _export.to_tensorboard}
    write = writers[check_choice("--format", form, tuple(writers))]
    selected = Capture.from_options({"ranks": ranks}).ranks if ranks else None
    try:
        write(_run.open(path, attempt=attempt), output, selected)
    except OSError as error:
        raise ProbeError(f"can't write {output}: {error.strerror or error}. Choose another place.") from None
    print(f"wrote {output}")


@app.command("import")
def import_dump(
    dump: Annotated[str, typer.Argument(help="A folder that msprobe wrote.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A new folder for the run.")],
) -> None:
    """Convert an msprobe dump to a run, which opens much faster: probe import dump_path -o runs/a"""
    from . import _import

    print(f"wrote {_import.convert(dump, output)}")


def main() -> None:
    args = sys.argv[1:]
    if args and args[0] not in ("--help", "--version") and (args[0].startswith("-") or args[0].endswith(".py")):
        args.insert(0, "record")
    if args[:1] != ["record"]:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(args, prog_name="probe")
    except ProbeError as error:
        print(f"probe: {error}", file=sys.stderr)
        sys.exit(2)
    except _HandOver as handed:
        run_script = handed.args[0]
    run_script()
