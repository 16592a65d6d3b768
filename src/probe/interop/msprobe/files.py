"""Reads one of a dump's JSON or CSV files. Of one that is cut short, what is whole is kept."""

import contextlib
import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from probe.utils.text_files import decode

MAX_FILE_BYTES = 2 << 30
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')


def read_json(path: Path, damage: list[str]) -> dict[str, Any]:
    text = _text(path, damage)
    if text is None:
        return {}
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = _whole_part(text, 0)
        count = len(content["data"]) if isinstance(content.get("data"), dict) else len(content)
        damage.append(f"{path} is cut short or damaged. Its first {count:,} entries are whole, and were read")
    if not isinstance(content, dict):
        damage.append(f"{path} does not hold a JSON object")
        return {}
    return content


def read_csv(path: Path, damage: list[str], needs: str) -> list[dict[str, str]]:
    """The header is the first line that has the column `needs`. A spreadsheet may have changed the delimiter."""
    lines = (_text(path, damage) or "").splitlines(keepends=True)
    first = next((index for index, line in enumerate(lines[:20]) if re.search(rf"(?i)\b{needs}\b", line)), None)
    if first is None:
        damage.append(f"{path} has no column {needs!r}")
        return []
    delimiter, rows = max(",;\t|", key=lines[first].count), []
    try:
        header, *body = csv.reader(io.StringIO("".join(lines[first:])), delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        damage.append(f"{path} can't be read: {error}")
        return []
    names = [name.strip().lower() for name in header]
    for cells in (cells for cells in body if any(cell.strip() for cell in cells)):
        if len(cells) < len(list(filter(None, names))):
            damage.append(f"{path} has a line that is cut short")
        else:
            rows.append({name: cell.strip() for name, cell in zip(names, cells, strict=False) if name})
    return rows


def _text(path: Path, damage: list[str]) -> str | None:
    try:
        if not path.is_file():  # opening a pipe would block
            return None
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OSError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        return decode(path.read_bytes())
    except (OSError, ValueError) as error:
        damage.append(f"{path} can't be read: {error}")
        return None


def _whole_part(text: str, position: int, *, is_inner: bool = False) -> dict[str, Any]:
    found: dict[str, Any] = {}
    decoder = json.JSONDecoder()
    while key := _KEY.match(text, position):
        try:
            name = json.loads(key[1])
            found[name], position = decoder.raw_decode(text, key.end())
        except (ValueError, RecursionError):
            with contextlib.suppress(ValueError):
                if not is_inner and json.loads(key[1]) == "data":
                    found["data"] = _whole_part(text, key.end(), is_inner=True)
            break
    return found
