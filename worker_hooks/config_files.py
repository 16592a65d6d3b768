"""Reads a TOML, YAML or JSON file of options, in whatever text encoding it was saved."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from probe.utils.errors import OptionError
from probe.utils.text_files import decode

MAX_FILE_BYTES = 1 << 20


def read_mapping(given: Any, option: str, content_text: str) -> dict[str, Any]:
    """Parse the file that is given as `option`. `content_text` tells a user what the file must map to what."""
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{option} must be the path of a TOML, YAML or JSON file, not a {type(given).__name__}.")
    path = Path(given).expanduser()
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise OptionError(f"{path}: a configuration file's name must end in .toml, .yaml, .yml or .json.")
    try:
        text = _read_text(path)
        if not text.strip():
            return {}
        content = parse(text)
    except OSError as error:
        raise OptionError(f"can't read {path}: {error.strerror}. Check the path given as {option}.") from None
    except RecursionError:
        raise OptionError(f"can't read {path}: it is nested too deeply. Options are at most 3 levels deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        one_line = " ".join(str(error).split())
        raise OptionError(f"can't read {path}: {one_line}") from None
    if not isinstance(content, dict | None):
        raise OptionError(f"{path} must map {content_text}.")
    return content or {}


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return decode(raw)


def _reject_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is set twice. Remove one.")
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_reject_duplicates)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error}. JSON allows no comments and no comma after the last item; YAML does.") from None


def _parse_yaml(text: str) -> Any:
    root = yaml.compose(text, yaml.SafeLoader)
    if isinstance(root, yaml.MappingNode):
        # The loader would silently keep the last of two equal keys.
        _reject_duplicates((str(key.value), None) for key, _ in root.value if isinstance(key, yaml.ScalarNode))
    # Scalars stay text until validation: YAML would read the steps 010 as eight, and 1:30 as ninety.
    return yaml.load(text, yaml.BaseLoader)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
