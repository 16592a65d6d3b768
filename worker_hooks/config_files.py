"""Reads a TOML, YAML or JSON file of options, in whatever text encoding it was saved."""

import functools
import json
import os
import re
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tomli

from probe.utils import limits, paths
from probe.utils.errors import OptionError
from probe.utils.text_files import decode
from probe.worker_hooks.config_yaml import parse_yaml

MAX_FILE_BYTES = 1 << 20
_MAX_MESSAGE_LENGTH = 400
# A string that is never closed matches too, so that no text is scanned twice.
_TOML_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^"\\]|"(?!""))*"{0,5}|"(?:\\.|[^"\\\n])*"?'''
    r"""|'''(?:[^']|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)
_TOML_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]*){{{limits.MAX_DEPTH + 1}}}")
# Each key and each table costs tomli several times what an item of a list does.
_MAX_TOML_KEYS = 50_000


def read_mapping(given: Any, option: str, content_text: str) -> dict[str, Any]:
    """Parse the file that is given as `option`. `content_text` tells a user what the file must map to what."""
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{option} must be the path of a TOML, YAML or JSON file, not a {type(given).__name__}.")
    path = paths.expanded(given)
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise OptionError(f"{path}: a configuration file's name must end in .toml, .yaml, .yml or .json.")
    try:
        text = _read_text(path)
        if not text.strip():
            return {}
        content = _parse_within_limits(parse, text)
    except OSError as error:
        raise OptionError(f"can't read {path}: {error.strerror}. Check the path given as {option}.") from None
    except RecursionError:
        raise OptionError(f"can't read {path}: {limits.TOO_DEEP}.") from None
    except ValueError as error:
        raise OptionError(f"can't read {path}: {_describe(error)}.") from None
    if not isinstance(content, dict | None):
        raise OptionError(f"{path} must map {content_text}.")
    return dict(content or {})


@functools.lru_cache(1)  # a configuration is read for its output, and again for its options
def _parse_within_limits(parse: Callable[[str], Any], text: str) -> Any:
    content = parse(text)
    problem = limits.size_problem(content)
    if problem and parse is parse_yaml and re.search(r"&\w", text):
        raise ValueError(f"with each alias written out, {problem}")
    if problem:
        raise ValueError(problem)
    return content


def _read_text(path: Path) -> str:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
        raise ValueError("it is a folder, a pipe or a device. Give a plain file")
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Use ranges and globs")
    return decode(raw)


def _describe(error: ValueError) -> str:
    if "set_int_max_str_digits" in str(error):  # Python's own advice is no help here
        return limits.TOO_LARGE
    return " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]


def _reject_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r:.80} is set twice. Remove one")
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_reject_duplicates)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error}. JSON allows no comments and no comma after the last item; YAML does") from None


def _parse_toml(text: str) -> Any:
    """The limits are checked first, since tomli's time and memory grow with the square of a dotted key's parts."""
    syntax = _TOML_STRING_OR_COMMENT.sub("", text)
    if _TOML_DEEP_KEY.search(syntax):
        raise ValueError(f"a dotted key has more than {limits.MAX_DEPTH + 1} parts. Shorten it, or put it in quotes")
    if syntax.count(",") > limits.MAX_VALUES:
        raise ValueError(limits.TOO_MANY)
    if sum(map(syntax.count, ".=[")) > _MAX_TOML_KEYS:
        raise ValueError(f"it holds more than {_MAX_TOML_KEYS:,} keys and parts of keys. Use globs, and quote names")
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        if str(error).startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
            raise ValueError(f"a key is set twice. Remove one: {error}") from None
        raise


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".json": _parse_json,
}
