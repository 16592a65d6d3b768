"""The commands that turn a run into other files, or other files into a run."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from probe.cli import flags
from probe.utils.errors import OptionError, ProbeError


def query(
    path: flags.RunPath,
    sql: Annotated[
        str | None, typer.Argument(metavar="[SQL]", help="DuckDB SQL, or - to read it. Without it, list the views.")
    ] = None,
    file_format: Annotated[str | None, typer.Option("--format", help="table (default), csv, json or parquet.")] = None,
    as_json: flags.AsJson = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .parquet, .csv, .json or .xlsx file to write.")
    ] = None,
    attempt: flags.Attempt = None,
) -> None:
    """Run SQL over a run's tables and views.

    Examples:
        probe query runs/a
        probe query runs/a "SELECT step, rank, name FROM records WHERE num_nan > 0 ORDER BY step, seq LIMIT 10"
        probe query runs/a "SELECT * FROM aligned" -o collectives.parquet
    """
    from probe import _run
    from probe.analysis.sql import views
    from probe.report import export, terminal

    file_format = _query_format(file_format, as_json, output)
    run = _run.open(path, attempt=attempt)
    if sql is None:
        table = views()
    elif sql == "-":
        table = run.sql(sys.stdin.read())
    else:
        table = run.sql(sql)
    with contextlib.suppress(BrokenPipeError):
        if output is not None:
            print(f"wrote {export.export(table, output)}")
        elif file_format == "table":
            terminal.show(table)
        else:
            export.write(table, file_format, sys.stdout.buffer)


def _query_format(given: str | None, as_json: bool, output: Path | None) -> str:
    """--format, --json and the suffix of --output must agree."""
    from probe.report import export
    from probe.worker_hooks.config import check_choice

    asked = set()
    if given:
        asked.add(given)
    if as_json:
        asked.add("json")
    if output:
        asked.add(export.format_of(export.checked(output)))
    if len(asked) > 1:
        raise OptionError(f"the output can't be both {' and '.join(sorted(asked))}. Give one format.")
    file_format = check_choice("--format", next(iter(asked), "table"), ("table", *export.FORMATS))
    if output is None and file_format in ("parquet", "xlsx") and sys.stdout.isatty():
        raise OptionError(f"{file_format} is not for a terminal. Give a file, as in -o rows.{file_format}.")
    return file_format


def export(
    path: flags.RunPath,
    file_format: Annotated[str, typer.Option("--format", help="perfetto, tensorboard or msprobe.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write, or Perfetto's .json file.")],
    ranks: flags.Ranks = None,
    steps: flags.Steps = None,
    attempt: flags.Attempt = None,
) -> None:
    """Write a run for Perfetto, TensorBoard or msprobe.

    Examples:
        probe export runs/a --format perfetto --steps 100-110 -o trace.json
        probe export runs/a --format tensorboard -o boards/a
        probe export runs/a --format msprobe -o dump_path
    """
    from probe import _export, _run
    from probe.worker_hooks.config import Capture, check_choice

    writers: dict[str, Callable[..., object]] = {
        "perfetto": _export.to_perfetto,
        "tensorboard": _export.to_tensorboard,
        "msprobe": _export.to_msprobe,
    }
    write = writers[check_choice("--format", file_format, tuple(writers))]
    chosen = Capture.from_options({"ranks": ranks, "steps": steps})
    # None leaves the choice of ranks to the format.
    chosen_ranks = chosen.ranks if ranks else None
    try:
        write(_run.open(path, attempt=attempt), output, chosen_ranks, chosen.steps)
    except OSError as error:
        raise ProbeError(f"can't write {output}: {error.strerror or error}. Choose another place.") from None
    print(f"wrote {output}")


def import_dump(
    dump: Annotated[str, typer.Argument(metavar="DUMP", help="A folder that msprobe wrote.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A new folder for the run.")],
) -> None:
    """Convert an msprobe dump to a run, which opens much faster.

    Examples:
        probe import dump_path -o runs/a
    """
    from probe import _import

    print(f"wrote {_import.convert(dump, output)}")
