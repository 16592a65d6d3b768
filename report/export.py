"""Writes a table as Parquet, CSV or a spreadsheet. Text from a job never becomes a formula or a link."""

import csv
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from probe.storage.errors import OptionError, ProbeError
from probe.storage.layout import appearing

MAX_SHEET_ROWS = (1 << 20) - 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def checked(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _WRITERS:
        raise OptionError(f"can't export to {str(path)!r:.200}. Give a name that ends in {', '.join(_WRITERS)}.")
    return Path(path).expanduser()


def export(table: pa.Table, path: str | os.PathLike[str]) -> Path:
    target = checked(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with appearing(target) as hidden:
            _WRITERS[target.suffix.lower()](table, hidden)
    except OSError as error:
        raise ProbeError(f"can't write {target}: {error.strerror or error}. Choose another place.") from None
    return target


def _rows(table: pa.Table) -> Iterator[list[Any]]:
    for batch in table.to_batches(10_000):
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield [str(value) if isinstance(value, list) else value for value in row]


def _write_csv(table: pa.Table, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(table.column_names)
        for row in _rows(table):
            writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA_STARTS) else x for x in row)


def _write_sheets(table: pa.Table, path: Path) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with path.open("wb") as file, xlsxwriter.Workbook(file, options | {"nan_inf_to_errors": True}) as book:
        for start in range(0, max(table.num_rows, 1), MAX_SHEET_ROWS):
            sheet, part = book.add_worksheet(), table.slice(start, MAX_SHEET_ROWS)
            # `write` would still take "{=...}" for an array formula.
            sheet.add_write_handler(str, lambda on, *cell: on.write_string(*cell))
            sheet.write_row(0, 0, table.column_names, book.add_format({"bold": True}))
            sheet.freeze_panes(1, 0)
            sheet.autofilter(0, 0, part.num_rows, table.num_columns - 1)
            for number, row in enumerate(_rows(part), 1):
                sheet.write_row(number, 0, row)


_WRITERS: dict[str, Callable[[pa.Table, Path], None]] = {
    ".parquet": pq.write_table,
    ".csv": _write_csv,
    ".xlsx": _write_sheets,
}
