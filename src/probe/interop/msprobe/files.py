"""Reads one of a dump's JSON or CSV files. Of one that is cut short, what is whole is kept."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from probe.utils.text_files import decode, without_cut_character

MAX_FILE_BYTES = 2 << 30
# A CSV file may have a title above its header, within this many lines.
MAX_HEADER_LINE = 20
# The next key of a JSON object, with the punctuation around it.
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')


def read_json(path: Path, damage: list[str]) -> dict[str, Any]:
    """The file's object, which is empty if the file is absent. What is wrong with it is appended to `damage`."""
    text = _read_text(path, damage)
    if text is None:
        return {}
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = _whole_items(text, 0)
        count = len(content)
        if isinstance(content.get("data"), dict):
            count = len(content["data"])
        damage.append(f"{path} is cut short or damaged. Its first {count:,} entries are whole, and were read")
    if not isinstance(content, dict):
        damage.append(f"{path} does not hold a JSON object")
        return {}
    return content


def read_csv(path: Path, damage: list[str], needs: str) -> list[dict[str, str]]:
    """The file's rows, by lower-case column name. What is wrong with it is appended to `damage`.

    The header is the first line that has the column `needs`. A spreadsheet may have changed the delimiter.
    """
    lines = (_read_text(path, damage) or "").splitlines(keepends=True)
    first = _find_header(lines, needs)
    if first is None:
        damage.append(f"{path} has no column {needs!r}")
        return []
    delimiter = max(",;\t|", key=lines[first].count)
    try:
        header, *body = csv.reader(io.StringIO("".join(lines[first:])), delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        damage.append(f"{path} can't be read: {error}")
        return []
    names = [name.strip().lower() for name in header]
    num_named = len(names) - names.count("")
    rows = []
    for line in body:
        cells = [cell.strip() for cell in line]
        if not any(cells):
            continue
        if len(cells) < num_named:
            damage.append(f"{path} has a line that is cut short")
            continue
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        rows.append(row)
    return rows


def _find_header(lines: list[str], column: str) -> int | None:
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        if re.search(rf"(?i)\b{column}\b", line):
            return index
    return None


def _read_text(path: Path, damage: list[str]) -> str | None:
    try:
        if not path.is_file():  # opening a pipe would block
            return None
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OSError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        return decode(without_cut_character(path.read_bytes()))
    except (OSError, ValueError) as error:
        damage.append(f"{path} can't be read: {error}")
        return None


def _whole_items(text: str, position: int, *, is_inner: bool = False) -> dict[str, Any]:
    """The items of the JSON object at `position`, up to the first broken one. Of a broken `data`, likewise."""
    items: dict[str, Any] = {}
    decoder = json.JSONDecoder()
    while key := _KEY.match(text, position):
        try:
            name = json.loads(key[1])
        except ValueError:
            break
        try:
            items[name], position = decoder.raw_decode(text, key.end())
        except (ValueError, RecursionError):
            if name == "data" and not is_inner:
                items["data"] = _whole_items(text, key.end(), is_inner=True)
            break
    return items
