"""Writes a table as Parquet, CSV, JSON or a spreadsheet. Text from a job never becomes a formula or a link."""

import codecs
import csv
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from probe.storage.layout import atomic_write
from probe.utils import paths
from probe.utils.errors import OptionError, ProbeError

MAX_SHEET_ROWS = (1 << 20) - 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def checked(path: str | os.PathLike[str]) -> Path:
    """The path, if its suffix names a format that can be written."""
    if not isinstance(path, str | os.PathLike) or format_of(Path(path)) not in FORMATS:
        raise OptionError(f"can't export to {str(path)!r:.200}. Give a name that ends in .{', .'.join(FORMATS)}.")
    return paths.file_to_write(path)


def format_of(path: Path) -> str:
    """As in "csv"."""
    return path.suffix.lower().removeprefix(".")


def export(table: pa.Table, path: str | os.PathLike[str]) -> Path:
    """Write a file in the format that its suffix names. It appears whole or not at all."""
    target = checked(path)
    file_format = format_of(target)
    try:
        with atomic_write(target) as hidden, hidden.open("wb") as file:
            if file_format == "csv":
                file.write(codecs.BOM_UTF8)  # by which spreadsheets know the encoding
            write(table, file_format, file)
    except OSError as error:
        raise ProbeError(f"can't write {target}: {error.strerror or error}. Choose another place.") from None
    return target


def write(table: pa.Table, file_format: str, file: BinaryIO) -> None:
    """Write to an open file, such as stdout."""
    try:
        FORMATS[file_format](table, file)
    except pa.ArrowException as error:
        raise ProbeError(f"the table can't be written as {file_format}: {error}. Cast that column to text.") from None


def rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    """Converts a batch at a time, so that a large table never becomes Python objects all at once."""
    for batch in table.to_batches(10_000):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _cells(table: pa.Table) -> Iterator[list[Any]]:
    for row in rows(table):
        yield [value if isinstance(value, int | float | Decimal | None) else str(value) for value in row]


def _write_csv(table: pa.Table, file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    for row in itertools.chain([table.column_names], _cells(table)):
        cells = list(row)
        for index, cell in enumerate(cells):
            if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
                cells[index] = f"'{cell}"
        writer.writerow(cells)


def _write_json(table: pa.Table, file: BinaryIO) -> None:
    if len(set(table.column_names)) < table.num_columns:
        raise ProbeError("two columns have one name, which JSON can't hold. Rename one with AS.")
    file.write(b"[")
    separator = "\n"
    for row in rows(table):
        by_column = dict(zip(table.column_names, row, strict=True))
        line = json.dumps(_json_value(by_column), default=str)
        file.write(f"{separator}{line}".encode())
        separator = ",\n"
    file.write(b"\n]\n")


def _json_value(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _write_sheets(table: pa.Table, file: BinaryIO) -> None:
    import xlsxwriter

    options = {
        "constant_memory": True,
        "strings_to_formulas": False,
        "strings_to_urls": False,
        "nan_inf_to_errors": True,
    }
    with xlsxwriter.Workbook(file, options) as book:
        for start in range(0, max(table.num_rows, 1), MAX_SHEET_ROWS):
            part = table.slice(start, MAX_SHEET_ROWS)
            sheet = book.add_worksheet()
            # `write` would still take "{=...}" for an array formula.
            sheet.add_write_handler(str, lambda worksheet, *cell: worksheet.write_string(*cell))
            sheet.write_row(0, 0, table.column_names, book.add_format({"bold": True}))
            sheet.freeze_panes(1, 0)
            sheet.autofilter(0, 0, part.num_rows, table.num_columns - 1)
            for number, row in enumerate(_cells(part), 1):
                sheet.write_row(number, 0, row)


FORMATS: dict[str, Callable[[pa.Table, BinaryIO], None]] = {
    "csv": _write_csv,
    "json": _write_json,
    "parquet": pq.write_table,
    "xlsx": _write_sheets,
}
