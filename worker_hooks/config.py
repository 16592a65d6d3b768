"""What to capture: one typed configuration, from keyword arguments or a file."""

import difflib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from probe.interop.msprobe import config as msprobe_config
from probe.utils.errors import OptionError
from probe.utils.ranges import Ranges
from probe.worker_hooks.config_files import read_mapping

_EMPTY = ("", "~", "null")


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
_Numbers = Annotated[Ranges, pydantic.PlainValidator(Ranges.parse), pydantic.PlainSerializer(str)]
_Count = Annotated[int, _Number, pydantic.Field(ge=0, le=1 << 40)]
_Ranks = Annotated[int, _Number, pydantic.Field(ge=1, le=1 << 20)]


class Replicas(pydantic.BaseModel, extra="forbid", frozen=True):
    """Parameters that must be equal. With `tied`, all of them to each other, and otherwise name by name."""

    names: _Globs
    ranks: _Numbers = Ranges.parse(None)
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


_Argument = Annotated[str, pydantic.BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Attention(pydantic.BaseModel, extra="forbid", frozen=True):
    """Modules, or a function by its dotted path, that take Q and K. An argument is named by its position or keyword."""

    names: _Globs = ()
    function: Annotated[str, pydantic.StringConstraints(pattern=r"^\w+(\.\w+)+$")] | None = None
    layout: Annotated[
        Literal["b,h,s,d", "b,s,h,d", "s,b,h,d"],
        pydantic.BeforeValidator(lambda value: ",".join(filter(str.isalpha, str(value).lower()))),
    ] = "b,h,s,d"
    query: _Argument = "0"
    key: _Argument = "1"
    mask: _Argument | None = None
    # Whether True hides a key, as in Megatron, or shows it, as in torch.
    mask_hides: bool = False
    causal: bool = False
    scale: Annotated[float, _Number] | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not self.names and not self.function:
            raise ValueError("an entry of attention needs the names of modules, or a function")
        return self


def _attention(value: Any) -> Any:
    word = _word(value)
    return None if word in (None, False, "false") else () if word in (True, "true") else _one_or_many(value)


class Monitors(pydantic.BaseModel, extra="forbid", frozen=True):
    every: Annotated[int, _Number, pydantic.Field(ge=1, le=1 << 40)] = 10
    spectra: bool = True
    # The framework's own are found unaided. False leaves out all.
    attention: Annotated[tuple[Attention, ...] | None, pydantic.BeforeValidator(_attention)] = ()


def _monitors(value: Any) -> Any:
    """The short forms are true, false and a number of steps."""
    word = _word(value)
    if word is True or word in ("true", "yes", "on"):
        return {}
    if word is None or word is False or word in ("false", "no", "off"):
        return None
    return (
        {"every": word.removeprefix("every ") if isinstance(word, str) else word}
        if isinstance(word, int | str)
        else value
    )


class SelfCheck(pydantic.BaseModel, extra="forbid", frozen=True):
    oracle: Annotated[Literal["precision", "cpu"], _Word] = "precision"
    perturb: bool = True
    fix: _Globs = ()


def _from_dims(value: Any) -> Any:
    """The short form maps globs on parameters to dims."""
    if isinstance(value, Mapping) and "names" not in value:
        return [{"names": glob, "dim": dim} for glob, dim in value.items()]
    return _one_or_many(value)


class Capture(pydantic.BaseModel, extra="forbid", frozen=True):
    level: Annotated[Literal["step", "module", "op"], _Word] = "module"
    task: Annotated[Literal["statistics", "tensor", "overflow", "structure", "self_check", "kernel"], _Word] = (
        "statistics"
    )
    steps: _Numbers = Ranges.parse(None)
    ranks: _Numbers = Ranges.parse(None)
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
    monitors: Annotated[Monitors | None, pydantic.BeforeValidator(_monitors)] = None
    self_check: SelfCheck = SelfCheck()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _imply_level(cls, options: Any) -> Any:
        return options | {"level": "op"} if _word(options.get("task")) == "self_check" else options

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for option, task in (("kernels", "kernel"), ("self_check", "self_check")):
            if self.task != task and getattr(self, option) != type(self).model_fields[option].default:
                raise OptionError(f'{option} has no effect without task="{task}". Set that too.')
        if self.monitors and self.task == "structure":
            raise OptionError('monitors need values, and task="structure" reads none. Leave one of them out.')
        return self

    @classmethod
    def from_options(cls, options: Mapping[str, Any], other_names: Iterable[str] = ()) -> Self:
        """Keyword arguments win over the file in `config`. A misspelt name may also mean one of `other_names`."""
        given = dict(options)
        path = given.pop("config", None)
        from_file = {} if path is None else read_mapping(path, "config", 'option names to values, as in: level = "op"')
        if msprobe_config.is_msprobes(from_file):
            try:
                from_file = msprobe_config.translate(from_file)
            except OptionError as error:
                raise OptionError(f"{path}: {error}") from None
        # An option that a YAML file leaves empty keeps its default.
        from_file = {key: each for key, each in from_file.items() if each not in _EMPTY or key not in cls.model_fields}
        try:
            return cls.model_validate(from_file | given)
        except pydantic.ValidationError as error:
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            if not problem["loc"]:
                raise problem["ctx"]["error"] from None
            if problem["loc"][0] in given:
                raise OptionError(_explain(problem, [*cls.model_fields, "config", *other_names])) from None
            raise OptionError(f"{path}: {_explain(problem, list(cls.model_fields))}") from None


_NESTED: dict[str, type[pydantic.BaseModel]] = {
    "shards": Shards,
    "replicas": Replicas,
    "kernels": Kernels,
    "monitors": Monitors,
    "attention": Attention,
    "self_check": SelfCheck,
}


def output_of(given: Any, options: Mapping[str, Any]) -> Any:
    """The output that is given, or else the `dump_path` of an msprobe configuration."""
    path = options.get("config")
    dump_path = None if path is None else read_mapping(path, "config", "options to values").get("dump_path")
    if given is not None and dump_path and os.path.abspath(str(given)) != os.path.abspath(str(dump_path)):
        print(f"probe: the output that is given takes the place of dump_path in {path}", file=sys.stderr)
    return (dump_path or None) if given is None else given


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
        known = _NESTED["attention" if "attention" in inner[:-1] else option].model_fields if inner else names
        return f"unknown option {unknown!r}. {suggest(unknown, known)}"
    if problem["type"] == "missing":
        return f"an entry of {option} has no {inner[-1]!r}. Add it."
    option = ".".join([option, *(each for each in inner if isinstance(each, str))]) if option in _NESTED else option
    shown = repr(problem["input"]) if isinstance(problem["input"], str | int | float | None) else "this value"
    if problem["type"] == "literal_error":
        choices = re.findall("'(.*?)'", problem["ctx"]["expected"])
        return f"{option} can't be {shown[:80]}. {suggest(problem['input'], choices)}"
    if option == "scope":
        return "scope takes two names, the first and the last module to record, as in ['blocks.2', 'blocks.5']."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{option} can't be {shown[:80]}: {reason[0].lower()}{reason[1:]}."
