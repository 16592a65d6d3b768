"""A table for a person to read. Rich leaves out the styles in a pipe, and the colours under NO_COLOR."""

import sys
from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from probe.report.export import rows
from probe.utils.formatting import printable
from probe.utils.logs import get_logger

logger = get_logger(__name__)

MAX_ROWS = 1000
_UNLIMITED_WIDTH = 100_000
# A terminal that leaves a column less than this gets long lines.
_MIN_COLUMN_WIDTH = 12


def show(table: pa.Table) -> None:
    """Print the first `MAX_ROWS` rows to stdout."""
    console = Console(highlight=False)
    if not sys.stdout.isatty() or console.width < _MIN_COLUMN_WIDTH * table.num_columns:
        console.width = _UNLIMITED_WIDTH
    shown = Table(*map(_column, table.schema), box=None, pad_edge=False)
    for row in rows(table.slice(0, MAX_ROWS)):
        shown.add_row(*map(_cell, row))
    with console.capture() as captured:
        console.print(shown)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if table.num_rows > MAX_ROWS:
        logger.warning(f"these are {MAX_ROWS:,} of {table.num_rows:,} rows. --format csv gives all")


def _column(field: pa.Field) -> Column:
    is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
    return Column(_cell(field.name), justify="right" if is_number else "left", overflow="fold")


def _cell(value: Any) -> Text:
    if value is None:
        return Text("")
    if isinstance(value, float):
        return Text(f"{value:.6g}")
    return Text(printable(str(value)))
