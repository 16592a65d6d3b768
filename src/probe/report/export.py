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

from probe.storage.layout import appearing
from probe.utils.errors import OptionError, ProbeError

MAX_SHEET_ROWS = (1 << 20) - 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def checked(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower()[1:] not in FORMATS:
        raise OptionError(f"can't export to {str(path)!r:.200}. Give a name that ends in .{', .'.join(FORMATS)}.")
    return Path(path).expanduser()


def export(table: pa.Table, path: str | os.PathLike[str]) -> Path:
    target = checked(path)
    try:
        with appearing(target) as hidden, hidden.open("wb") as file:
            form = target.suffix.lower()[1:]
            file.write(codecs.BOM_UTF8 if form == "csv" else b"")  # by which spreadsheets know the encoding
            write(table, form, file)
    except OSError as error:
        raise ProbeError(f"can't write {target}: {error.strerror or error}. Choose another place.") from None
    return target


def write(table: pa.Table, form: str, file: BinaryIO) -> None:
    try:
        FORMATS[form](table, file)
    except pa.ArrowException as error:
        raise ProbeError(f"the table can't be written as {form}: {error}. Cast that column to text.") from None


def rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(10_000):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _cells(table: pa.Table) -> Iterator[list[Any]]:
    for row in rows(table):
        yield [value if isinstance(value, int | float | Decimal | None) else str(value) for value in row]


def _write_csv(table: pa.Table, file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    for row in itertools.chain([table.column_names], _cells(table)):
        writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA_STARTS) else x for x in row)


def _write_json(table: pa.Table, file: BinaryIO) -> None:
    if len(set(table.column_names)) < table.num_columns:
        raise ProbeError("two columns have one name, which JSON can't hold. Rename one with AS.")
    file.write(b"[")
    for number, row in enumerate(rows(table)):
        line = json.dumps(_plain(dict(zip(table.column_names, row, strict=True))), default=str)
        file.write(f"{',' * bool(number)}\n{line}".encode())
    file.write(b"\n]\n")


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write_sheets(table: pa.Table, file: BinaryIO) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with xlsxwriter.Workbook(file, options | {"nan_inf_to_errors": True}) as book:
        for start in range(0, max(table.num_rows, 1), MAX_SHEET_ROWS):
            sheet, part = book.add_worksheet(), table.slice(start, MAX_SHEET_ROWS)
            # `write` would still take "{=...}" for an array formula.
            sheet.add_write_handler(str, lambda on, *cell: on.write_string(*cell))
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
