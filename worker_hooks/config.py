"""What to capture: one typed configuration, from keyword arguments or a file."""

import difflib
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml

from probe.storage.errors import OptionError
from probe.storage.numbers import Numbers

MAX_FILE_BYTES = 1 << 20


def _one_or_many(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | Mapping) else value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Word = pydantic.BeforeValidator(_word)
_Number = pydantic.BeforeValidator(_not_bool)
_Glob = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
_Globs = Annotated[tuple[_Glob, ...], pydantic.BeforeValidator(_one_or_many)]
_Numbers = Annotated[Numbers, pydantic.PlainValidator(Numbers.parse), pydantic.PlainSerializer(str)]
_Count = Annotated[int, _Number, pydantic.Field(ge=0, le=1 << 40)]
_Ranks = Annotated[int, _Number, pydantic.Field(ge=1, le=1 << 20)]


class Replicas(pydantic.BaseModel, extra="forbid", frozen=True):
    """Parameters that must be equal. With `tied`, all of them to each other, and otherwise name by name."""

    names: _Globs
    ranks: _Numbers = Numbers.parse(None)
    tied: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_glob(cls, value: Any) -> Any:
        return {"names": value} if isinstance(value, str) else value


class Shards(pydantic.BaseModel, extra="forbid", frozen=True):
    """Plain tensors of which each rank holds one of `parts` equal pieces: piece `rank // stride % parts`."""

    names: _Globs
    dim: Annotated[int, _Number, pydantic.Field(ge=-64, le=63)]
    of: Annotated[Literal["parameter", "input", "output"], _Word] = "parameter"
    parts: _Ranks | None = None
    stride: _Ranks = 1


def _listed(value: Any) -> Any:
    return [_word(each) for each in _one_or_many(value)] if isinstance(value, str | list | tuple) else value


_Category = Literal["min", "max", "mean", "norm", "counts"]


class Kernels(pydantic.BaseModel, extra="forbid", frozen=True):
    """What MindSpore dumps under task `kernel`."""

    names: _Globs = ()
    data: Annotated[Literal["tensors", "statistics"], _Word] = "tensors"
    categories: Annotated[tuple[_Category, ...], pydantic.BeforeValidator(_listed)] = ("min", "max", "mean", "norm")
    only: Annotated[Literal["overflow", "exception"] | None, _Word] = None
    synchronous: bool = True

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.only and self.data == "statistics":
            raise ValueError(f"MindSpore dumps only tensors at an {self.only}. Leave out data")
        if not {"min", "max"} <= set(self.categories) and "counts" not in self.categories:
            raise ValueError("an overflow shows only in min and max, or in counts. Add them to categories")
        return self


def _from_dims(value: Any) -> Any:
    """The short form maps globs on parameters to dims."""
    if isinstance(value, Mapping) and "names" not in value:
        return [{"names": glob, "dim": dim} for glob, dim in value.items()]
    return _one_or_many(value)


class Capture(pydantic.BaseModel, extra="forbid", frozen=True):
    level: Annotated[Literal["step", "module", "op"], _Word] = "module"
    task: Annotated[Literal["statistics", "tensor", "overflow", "structure", "kernel"], _Word] = "statistics"
    steps: _Numbers = Numbers.parse(None)
    ranks: _Numbers = Numbers.parse(None)
    include: _Globs = ()
    exclude: _Globs = ()
    scope: tuple[_Glob, _Glob] | None = None
    direction: Annotated[Literal["both", "forward", "backward"], _Word] = "both"
    side: Annotated[Literal["both", "inputs", "outputs"], _Word] = "both"
    save: _Globs = ()
    first_step: _Count = 0
    crc32: bool = False
    disk_budget_mb: Annotated[float, _Number, pydantic.Field(ge=0, le=1e12)] = 10_000
    max_overflows: _Count = 8
    keep_batches: Annotated[int, _Number, pydantic.Field(ge=0, le=1000)] = 0
    keep_steps: Annotated[int, _Number, pydantic.Field(ge=1, le=1 << 40)] | None = None
    replicas: Annotated[tuple[Replicas, ...], pydantic.BeforeValidator(_one_or_many)] = ()
    not_replicas: _Globs = ()
    shards: Annotated[tuple[Shards, ...], pydantic.BeforeValidator(_from_dims)] = ()
    kernels: Kernels = Kernels()

    @classmethod
    def from_options(cls, options: Mapping[str, Any], other_names: Iterable[str] = ()) -> Self:
        """Keyword arguments win over the file in `config`. A misspelt name may also mean one of `other_names`."""
        given = dict(options)
        path = given.pop("config", None)
        from_file = {} if path is None else read_mapping(path, "config", 'option names to values, as in: level = "op"')
        try:
            return cls.model_validate(from_file | given)
        except pydantic.ValidationError as error:
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            if problem["loc"][0] in given:
                raise OptionError(_explain(problem, [*cls.model_fields, "config", *other_names])) from None
            raise OptionError(f"{path}: {_explain(problem, list(cls.model_fields))}") from None


_NESTED: dict[str, type[pydantic.BaseModel]] = {"shards": Shards, "replicas": Replicas, "kernels": Kernels}


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(str(word).strip().lower()[:100], choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} can't be {value!r}. {suggest(value, choices)}")
    return value


def _explain(problem: Mapping[str, Any], names: list[str]) -> str:
    option, *inner = problem["loc"]
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        unknown = problem["loc"][-1]
        known = _NESTED[option].model_fields if inner else names
        return f"unknown option {unknown!r}. {suggest(unknown, known)}"
    if problem["type"] == "missing":
        return f"an entry of {option} has no {inner[-1]!r}. Add it."
    shown = repr(problem["input"]) if isinstance(problem["input"], str | int | float | None) else "this value"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{option} can't be {shown[:80]}. {suggest(problem['input'], choices)}"
    if option == "scope":
        return "scope takes two names, the first and the last module to record, as in ['blocks.2', 'blocks.5']."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{option} can't be {shown[:80]}: {reason[0].lower()}{reason[1:]}."


def read_mapping(given: Any, option: str, content_text: str) -> dict[str, Any]:
    """The file that is given as `option`. `content_text` says what it maps to what."""
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{option} must be the path of a TOML, YAML or JSON file, not a {type(given).__name__}.")
    path = Path(given).expanduser()
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise OptionError(f"{path}: a configuration file's name must end in .toml, .yaml, .yml or .json.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = _decode(raw)
        content = parse(text) if text.strip() else None
    except OSError as error:
        raise OptionError(f"can't read {path}: {error.strerror}. Check the path given as {option}.") from None
    except RecursionError:
        raise OptionError(f"can't read {path}: it is nested too deeply. Options are at most 3 levels deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise OptionError(f"can't read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise OptionError(f"{path} must map {content_text}.")
    return content or {}


def _decode(raw: bytes) -> str:
    try:
        # JSON's rule for telling UTF-8, -16 and -32 apart holds for any text that starts in ASCII.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").lstrip("\ufeff").rstrip("\x1a\0")


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is set twice. Remove one.")
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error}. JSON allows no comments and no comma after the last item; YAML does.") from None


def _parse_yaml(text: str) -> Any:
    root = yaml.compose(text, yaml.SafeLoader)
    if isinstance(root, yaml.MappingNode):
        _unique((str(key.value), None) for key, _ in root.value if isinstance(key, yaml.ScalarNode))
    # Scalars stay text until validation: YAML would read the steps 010 as eight, and 1:30 as ninety.
    return _with_nulls(yaml.load(text, yaml.BaseLoader))


def _with_nulls(content: Any) -> Any:
    """An option that is left empty keeps its default."""
    if not isinstance(content, dict):
        return content
    is_empty = ("", "~", "null")
    return {key: value for key, value in content.items() if value not in is_empty or key not in Capture.model_fields}


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
