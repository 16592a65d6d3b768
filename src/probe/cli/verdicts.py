"""The commands that judge a run."""

import contextlib
import dataclasses
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from probe.cli import flags
from probe.utils.errors import OptionError
from probe.utils.formatting import printable

if TYPE_CHECKING:
    from probe._compare import Comparison
    from probe._run import Run


def check(
    path: flags.RunPath,
    as_json: flags.AsJson = False,
    attempt: flags.Attempt = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Watch a running job until it ends.")] = False,
    wait: flags.Wait = None,
    json_lines: Annotated[bool, typer.Option("--json-lines", help="With --follow: one JSON object a line.")] = False,
    silence: flags.Silence = None,
    as_errors: flags.AsErrors = None,
    webhook: flags.Webhook = None,
    tensorboard: flags.TensorBoard = None,
    prometheus: flags.Prometheus = None,
    address: flags.ReadOn = None,
) -> None:
    """Diagnose a finished, crashed or running job from its files.

    Of a long run, it reads only what is new since the last check.

    Examples:
        probe check runs/a
        probe check --follow runs/a
        probe check dump_path --json
        probe check runs/a --silence 'untrained:*.pooler' --as-errors all
    """
    rules: dict[str, Any] = {"silence": silence or (), "as_errors": as_errors or ()}
    outlets = {"webhook": webhook, "tensorboard": tensorboard, "prometheus": prometheus}
    if follow and address:
        raise OptionError("--address is for one look at a large run. Leave it out, or --follow.")
    if follow:
        from probe.cli import following

        raise typer.Exit(exit_code(following.follow(path, attempt, rules | outlets, wait, as_json, json_lines)))
    only_for_follow = outlets | {"wait": wait, "json-lines": json_lines or None}
    if given := [name for name, value in only_for_follow.items() if value is not None]:
        raise OptionError(f"--{given[0]} is for a running job. Give --follow too.")
    with _read_on(address, _open(path, attempt, **rules)) as run:
        _print_and_exit(run, as_json)


def compare(
    path: flags.RunPath,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="The run that is known to be good.")],
    as_json: flags.AsJson = False,
    names: flags.NameMap = None,
    steps: flags.Steps = None,
    noise: flags.Noise = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .parquet, .csv, .json or .xlsx for the table.")
    ] = None,
) -> None:
    """Find where a run first differs from a reference, beyond rounding.

    Both may be checkpoints too: safetensors, files of torch.save, or torch's distributed checkpoints.

    Examples:
        probe compare runs/tp2 runs/single
        probe compare runs/bf16 runs/fp32 --steps 0-3 -o table.xlsx
    """
    from probe import _compare
    from probe.interop.checkpoints.folders import is_checkpoint
    from probe.report import export

    if output:
        output = export.checked(output)
    run = path if is_checkpoint(path) else _open(path, None)
    compared = _compare.compare(run, reference, names=names, steps=steps, noise=noise)
    if output:
        compared.export(output)
    _print_and_exit(compared, as_json)


def report(
    path: flags.RunPath,
    reference: Annotated[str | None, typer.Argument(metavar="[REFERENCE]", help="A run to compare it with.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .html file. By default in the run.")] = None,
    attempt: flags.Attempt = None,
    names: flags.NameMap = None,
    steps: flags.Steps = None,
    noise: flags.Noise = None,
    address: flags.ReadOn = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep the page fresh until the job ends.")] = False,
    wait: flags.Wait = None,
) -> None:
    """Write a run or a comparison as one HTML file.

    It needs no server and no network, so it can be attached to a ticket.

    Examples:
        probe report runs/a
        probe report --follow runs/a
        probe report runs/tp2 runs/single -o tp2.html
    """
    from probe import _compare, _pages
    from probe.interop.checkpoints.folders import is_checkpoint

    if is_checkpoint(path):
        raise OptionError(_compare.NO_PAGE)
    if reference is None and (names or steps or noise):
        raise OptionError("--names, --steps and --noise are for a comparison. Give a reference after the run.")
    if reference is not None and address:
        raise OptionError("a comparison is read on this machine. Leave --address out.")
    if follow and (reference is not None or address):
        raise OptionError("--follow is for one running job, and reads it on this machine. Give only the run.")
    if wait is not None and not follow:
        raise OptionError("--wait is for a running job. Give --follow too.")
    if output:
        output = _pages.checked(output)
    if follow:
        from probe.cli import following

        raise typer.Exit(exit_code(following.follow_with_page(path, attempt, wait, output)))
    with _read_on(address, _open(path, attempt)) as run:
        judged: Run | Comparison = run
        if reference is not None:
            judged = _compare.compare(run, reference, names=names, steps=steps, noise=noise)
        judged.report(output)
        _print_and_exit(judged, as_json=False)


def replay(
    path: flags.RunPath,
    as_json: flags.AsJson = False,
    attempt: flags.Attempt = None,
    modules: Annotated[list[str] | None, typer.Option("--import", help="A module that defines the operator.")] = None,
) -> None:
    """Run a guilty operator again on its saved inputs.

    That is the one that overflowed, or the one that the self-check suspects most.

    Examples:
        probe replay runs/a
        probe replay runs/a --import my_package.ops
    """
    from probe import _replay

    if modules:
        _import_modules(modules)
    replayed = _replay.replay(_open(path, attempt))
    if as_json:
        print(json.dumps(dataclasses.asdict(replayed), indent=2))
    else:
        print(printable(str(replayed)))
    raise typer.Exit(1)


def _import_modules(names: list[str]) -> None:
    """Also from the working directory."""
    sys.path.insert(0, "")
    for name in names:
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise OptionError(f"can't import {name}: {error}. Give its dotted name, as in my_package.ops.") from None


def _open(path: str, attempt: int | None, **options: Any) -> "Run":
    from probe import _run
    from probe.analysis.diagnosis import collect_garbage_rarely

    collect_garbage_rarely()
    run = _run.open(path, attempt=attempt, **options)
    run._resumes = True
    return run


@contextlib.contextmanager
def _read_on(address: str | None, run: "Run") -> Iterator["Run"]:
    """Without an address, a large run is read on this machine's cores."""
    if address is None:
        yield run
        return
    from probe._run import Run
    from probe.orchestrator import reader_pool

    with reader_pool.on_cluster(address, run._stored.store) as pool:
        yield Run(run._stored, rules=run._rules, resumes=True, pool=pool)


def _print_and_exit(judged: "Run | Comparison", as_json: bool) -> None:
    """The exit code is the verdict's, even if its reader has gone."""
    from probe.report import text

    with contextlib.suppress(BrokenPipeError):
        if as_json:
            print(text.as_json(judged.findings))
        else:
            print(judged)
    raise typer.Exit(exit_code(judged))


def exit_code(judged: "Run | Comparison") -> int:
    """0 for no error, 1 for an error, and 2 if nothing could be read."""
    from probe.analysis import nothing_read

    if nothing_read.is_only_error(judged.findings):
        return 2
    return 0 if judged.ok else 1
