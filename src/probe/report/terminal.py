"""A table for a person to read. Rich leaves out the styles in a pipe, and the colours under NO_COLOR."""

import sys
from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from probe.report.export import rows
from probe.utils.formatting import printable

MAX_ROWS = 1000
_UNLIMITED_WIDTH = 100_000
# A terminal that leaves a column less than this gets long lines.
_MIN_COLUMN_WIDTH = 12


def show(table: pa.Table) -> None:
    console = Console(highlight=False)
    if not sys.stdout.isatty() or console.width < _MIN_COLUMN_WIDTH * table.num_columns:
        console.width = _UNLIMITED_WIDTH
    is_number = [pa.types.is_integer(each) or pa.types.is_floating(each) for each in table.schema.types]
    columns = [
        Column(_cell(name), justify="right" if is_right else "left", overflow="fold")
        for name, is_right in zip(table.column_names, is_number, strict=True)
    ]
    shown = Table(*columns, box=None, pad_edge=False)
    for row in rows(table.slice(0, MAX_ROWS)):
        shown.add_row(*map(_cell, row))
    with console.capture() as captured:
        console.print(shown)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if table.num_rows > MAX_ROWS:
        print(f"probe: these are {MAX_ROWS:,} of {table.num_rows:,} rows. --format csv gives all", file=sys.stderr)


def _cell(value: Any) -> Text:
    return Text("" if value is None else f"{value:.6g}" if isinstance(value, float) else printable(str(value)))
