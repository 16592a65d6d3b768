"""The command line. It exits with 0 if no error was found, 1 if one was, and 2 if it could not run."""

import dataclasses
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .storage.errors import OptionError, ProbeError

app = typer.Typer(
    help="Find the rank, step and operation where a distributed training went wrong.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Attempt = Annotated[int | None, typer.Option(help="Which start of a restarted job. By default the latest.")]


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
    script: Annotated[Path, typer.Argument(help="The training script, which every rank runs.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    num_ranks: Annotated[int, typer.Option("--num-ranks", "-n")] = 8,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new folder for the run.")] = None,
    level: Annotated[str | None, typer.Option(help="step, module (default) or op.")] = None,
    task: Annotated[str | None, typer.Option(help="statistics (default), tensor, overflow or structure.")] = None,
    steps: Annotated[str | None, typer.Option(help="As in 3, 4-6, 100- or 'every 10'.")] = None,
    ranks: Annotated[str | None, typer.Option(help="As in 0,4-6.")] = None,
    include: Annotated[list[str] | None, typer.Option(help="A glob on names. May be repeated.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="A glob on names. May be repeated.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML, YAML or JSON file of capture options.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or npu.")] = "auto",
    address: Annotated[str | None, typer.Option(help="A Ray cluster's host:port.")] = None,
    hang_timeout: Annotated[float, typer.Option(help="Seconds until a long wait ends the job.")] = 1800,
    on_error: Annotated[str, typer.Option(help="continue or stop.")] = "continue",
    zoom: Annotated[bool, typer.Option("--zoom", help="After an overflow, run again to name the operator.")] = False,
) -> None:
    """Run a script on every rank and diagnose it: probe run -n 8 train.py --lr 0.1"""
    from ._run import LaunchError
    from .ray import launch

    if not script.is_file():
        raise OptionError(f"{script} is not a file. Give the training script, after probe's own options.")
    given: dict[str, Any] = {"level": level, "task": task, "steps": steps, "ranks": ranks, "config": config}
    capture: dict[str, Any] = {
        name: value for name, value in (given | {"include": include, "exclude": exclude}).items() if value is not None
    }
    try:
        finished = launch(
            _run_script,
            num_ranks,
            args=(str(script.absolute()), args or []),
            output=output,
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


def _run_script(path: str, args: list[str]) -> None:
    sys.argv = [path, *args]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


@app.command()
def check(path: RunPath, as_json: AsJson = False, attempt: Attempt = None) -> None:
    """Diagnose a finished, crashed or running run from its files."""
    from . import _run
    from .report import text

    opened = _run.open(path, attempt=attempt)
    print(text.as_json(opened.findings) if as_json else opened)
    raise typer.Exit(0 if opened.ok else 1)


@app.command()
def replay(path: RunPath, as_json: AsJson = False, attempt: Attempt = None) -> None:
    """Run the operator that overflowed again, and tell whether its inputs, its precision or the device is to blame."""
    from . import _replay, _run
    from .report import text

    replayed = _replay.replay(_run.open(path, attempt=attempt))
    print(json.dumps(dataclasses.asdict(replayed), indent=2) if as_json else text.printable(str(replayed)))
    raise typer.Exit(1)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="probe")
    except ProbeError as error:
        print(f"probe: {error}", file=sys.stderr)
        sys.exit(2)
