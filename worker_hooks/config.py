"""What to capture: one typed configuration, from keyword arguments or a file."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from typing_extensions import Self

from probe.interop.msprobe import config as msprobe_config
from probe.storage import rules
from probe.utils import limits
from probe.utils.errors import OptionError
from probe.utils.logs import get_logger
from probe.utils.ranges import Ranges
from probe.worker_hooks.config_errors import check_choice, explain, suggest
from probe.worker_hooks.config_files import read_mapping
from probe.worker_hooks.live_config import Live, Prometheus, Webhook

__all__ = [
    "Attention",
    "Capture",
    "Kernels",
    "Monitors",
    "Replicas",
    "SelfCheck",
    "Shards",
    "check_choice",
    "has_option",
    "operator_call",
    "output_of",
    "suggest",
]

logger = get_logger(__name__)

_YAML_EMPTY_VALUES = ("", "~", "null")
# Of one list of globs or entries.
MAX_LIST_ITEMS = 10_000
MAX_DISK_MB_AT_AUTO = 1000


def _one_or_many(value: Any) -> Any:
    """Where a list is expected, a single item or None will do."""
    if value is None:
        return []
    if isinstance(value, str | Mapping):
        return [value]
    if not isinstance(value, Iterable) or isinstance(value, bytes | pydantic.BaseModel):
        return value
    items = list(itertools.islice(value, MAX_LIST_ITEMS + 1))
    if len(items) > MAX_LIST_ITEMS:
        raise ValueError(f"it lists more than {MAX_LIST_ITEMS:,} items; join them with globs, as in 'layers.*.mlp'")
    return items


def _normalize(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().lower()
    return value


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _whole_number(value: Any) -> Any:
    """pydantic would read the text 1.000 as 1."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([.,' ]\d{3})+", value.strip()):
        raise ValueError("write a whole number without separators, as in 1000")
    return _not_bool(value)


_Word = pydantic.BeforeValidator(_normalize)
_Number = pydantic.BeforeValidator(_not_bool)
_Whole = pydantic.BeforeValidator(_whole_number)
_Glob = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
_Globs = Annotated[tuple[_Glob, ...], pydantic.BeforeValidator(_one_or_many)]
_Ranges = Annotated[Ranges, pydantic.PlainValidator(Ranges.from_option), pydantic.PlainSerializer(str)]
_Count = Annotated[int, _Whole, pydantic.Field(ge=0, le=1 << 40)]
_NumRanks = Annotated[int, _Whole, pydantic.Field(ge=1, le=1 << 20)]


def _known_rule(selector: str) -> str:
    name, _ = rules.split(selector)
    if name not in (*rules.RULES, "all"):
        raise ValueError(f"it names no rule. {suggest(name, rules.RULES).removesuffix('.')}")
    return selector


_Rules = Annotated[
    tuple[Annotated[_Glob, pydantic.AfterValidator(_known_rule)], ...], pydantic.BeforeValidator(_one_or_many)
]


class Replicas(pydantic.BaseModel, extra="forbid", frozen=True):
    """Parameters that must be equal. With `tied`, all of them to each other, and otherwise name by name."""

    names: _Globs
    ranks: _Ranges = Ranges.parse(None)
    tied: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_glob(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"names": value}
        return value


class Shards(pydantic.BaseModel, extra="forbid", frozen=True):
    """Plain tensors of which each rank holds one of `parts` equal pieces: piece `rank // stride % parts`."""

    names: _Globs
    dim: Annotated[int, _Whole, pydantic.Field(ge=-64, le=63)]
    of: Annotated[Literal["parameter", "input", "output"], _Word] = "parameter"
    parts: _NumRanks | None = None
    stride: _NumRanks = 1


def _normalize_all(value: Any) -> Any:
    if isinstance(value, Iterable):
        return [_normalize(word) for word in _one_or_many(value)]
    return value


_Category = Literal["min", "max", "mean", "norm", "counts", "hash"]
_Categories = Annotated[tuple[_Category, ...], pydantic.BeforeValidator(_normalize_all)]


class Kernels(pydantic.BaseModel, extra="forbid", frozen=True):
    """What MindSpore dumps under task `kernel`."""

    names: _Globs = ()
    data: Annotated[Literal["tensors", "statistics"], _Word] = "tensors"
    categories: _Categories = ("min", "max", "mean", "norm")
    only: Annotated[Literal["overflow", "exception"] | None, _Word] = None
    synchronous: bool = True
    # Of the statistics. By default they are taken on the device if it can.
    taken_on: Annotated[Literal["device", "host"] | None, _Word] = None
    precision: Annotated[Literal["high", "low"], _Word] = "high"

    @property
    def needs_host(self) -> bool:
        return "counts" in self.categories or "hash" in self.categories

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.only and self.data == "statistics":
            raise ValueError(f"MindSpore dumps only tensors at an {self.only}. Leave out data")
        if self.taken_on == "device" and self.needs_host:
            raise ValueError("only the host takes counts and a hash. Leave out taken_on")
        if not {"min", "max"} <= set(self.categories) and "counts" not in self.categories:
            raise ValueError("an overflow shows only in min and max, or in counts. Add them to categories")
        return self


def _position_as_text(value: Any) -> Any:
    if type(value) is int:
        return str(value)
    return value


def _normalize_layout(value: Any) -> str:
    """Only the letters count, so BSHD and [b, s, h, d] both give b,s,h,d."""
    return ",".join(filter(str.isalpha, str(value).lower()))


_Argument = Annotated[str, pydantic.BeforeValidator(_position_as_text)]
_Layout = Annotated[Literal["b,h,s,d", "b,s,h,d", "s,b,h,d"], pydantic.BeforeValidator(_normalize_layout)]


class Attention(pydantic.BaseModel, extra="forbid", frozen=True):
    """Modules, or a function by its dotted path, that take Q and K. An argument is named by its position or keyword."""

    names: _Globs = ()
    function: Annotated[str, pydantic.StringConstraints(pattern=r"^\w+(\.\w+)+$")] | None = None
    layout: _Layout = "b,h,s,d"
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


def _expand_attention(value: Any) -> Any:
    """The short forms are true, false and a single entry."""
    word = _normalize(value)
    if word in (None, False, "false"):
        return None
    if word in (True, "true"):
        return ()
    return _one_or_many(value)


class Monitors(pydantic.BaseModel, extra="forbid", frozen=True):
    """Which metrics of weights, inputs and attention are computed, once in `every` steps."""

    every: Annotated[int, _Whole, pydantic.Field(ge=1, le=1 << 40)] = 10
    spectra: bool = True
    # The framework's own attention needs no entry. None turns all attention metrics off.
    attention: Annotated[tuple[Attention, ...] | None, pydantic.BeforeValidator(_expand_attention)] = ()


def _expand_monitors(value: Any) -> Any:
    """The short forms are true, false and a number of steps."""
    word = _normalize(value)
    if word is True or word in ("true", "yes", "on"):
        return {}
    if word is None or word is False or word in ("false", "no", "off"):
        return None
    if isinstance(word, str):
        return {"every": word.removeprefix("every ")}
    if isinstance(word, int):
        return {"every": word}
    return value


class SelfCheck(pydantic.BaseModel, extra="forbid", frozen=True):
    """How operators are run again and compared under task `self_check`."""

    oracle: Annotated[Literal["precision", "cpu"], _Word] = "precision"
    perturb: bool = True
    fix: _Globs = ()


def _expand_shards(value: Any) -> Any:
    """The short form maps globs on parameters to dims."""
    if isinstance(value, Mapping) and "names" not in value:
        value = [{"names": glob, "dim": dim} for glob, dim in value.items()]
    return _one_or_many(value)


def operator_call(bound: str) -> tuple[str, int] | None:
    """Of an end of `scope` such as "relu:2", the glob and the call's number in the step. None for a module's name."""
    match = re.fullmatch(r"(.+):([0-9]{1,18})", bound)
    if match is None:
        return None
    return match[1], int(match[2])


_Task = Literal["statistics", "tensor", "overflow", "structure", "self_check", "kernel"]


class Capture(Live, frozen=True):
    """The options that say what a process records. docs/options.md describes each one."""

    level: Annotated[Literal["step", "auto", "module", "op"], _Word] = "module"
    task: Annotated[_Task, _Word] = "statistics"
    steps: _Ranges = Ranges.parse(None)
    ranks: _Ranges = Ranges.parse(None)
    include: _Globs = ()
    exclude: _Globs = ()
    scope: tuple[_Glob, _Glob] | None = None
    direction: Annotated[Literal["both", "forward", "backward"], _Word] = "both"
    side: Annotated[Literal["both", "inputs", "outputs"], _Word] = "both"
    save: _Globs = ()
    first_step: _Count = 0
    crc32: bool = False
    async_save: bool = False
    disk_budget_mb: Annotated[float, _Number, pydantic.Field(ge=0, le=1e12)] = 10_000
    max_overflows: _Count = 8
    keep_batches: Annotated[int, _Whole, pydantic.Field(ge=0, le=1000)] = 0
    keep_steps: Annotated[int, _Whole, pydantic.Field(ge=1, le=1 << 40)] | None = None
    max_disk_mb: Annotated[float, _Number, pydantic.Field(gt=0, le=1e12)] | None = None
    replicas: Annotated[tuple[Replicas, ...], pydantic.BeforeValidator(_one_or_many)] = ()
    not_replicas: _Globs = ()
    shards: Annotated[tuple[Shards, ...], pydantic.BeforeValidator(_expand_shards)] = ()
    kernels: Kernels = Kernels()
    monitors: Annotated[Monitors | None, pydantic.BeforeValidator(_expand_monitors)] = None
    self_check: SelfCheck = SelfCheck()
    brake: bool = True
    weight_sync: bool = True
    replay: bool = True
    silence: _Rules = ()
    as_errors: _Rules = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _imply_defaults(cls, options: Any) -> Any:
        if _normalize(options.get("task")) == "self_check":
            return options | {"level": "op"}
        if _normalize(options.get("level")) == "auto":
            return {"max_disk_mb": MAX_DISK_MB_AT_AUTO} | options
        return options

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for option, task in (("kernels", "kernel"), ("self_check", "self_check")):
            is_set = getattr(self, option) != type(self).model_fields[option].default
            if is_set and self.task != task:
                raise OptionError(f'{option} has no effect without task="{task}". Set that too.')
        if self.level != "op" and any(map(operator_call, self.scope or ())):
            raise OptionError('scope names a call of an operator, which needs level="op". Set that too.')
        if self.monitors and self.task == "structure":
            raise OptionError('monitors need values, and task="structure" reads none. Leave one of them out.')
        if not self.live and self.needing_a_watcher:
            raise OptionError(f"{self.needing_a_watcher[0]} has no effect with live=False. Leave one of them out.")
        # Each rank stores them in its manifest, which has a limit too.
        if len(json.dumps(self.model_dump(mode="json"), indent=2)) > limits.MAX_CHARACTERS:
            raise OptionError(f"the configuration can't be used: {limits.TOO_LONG}.")
        return self

    @classmethod
    def from_options(cls, options: Mapping[str, Any], other_names: Iterable[str] = ()) -> Self:
        """Keyword arguments win over the file in `config`. A misspelt name may also mean one of `other_names`."""
        given = dict(options)
        path = given.pop("config", None)
        for name, value in given.items():
            limits.check_size(name, value)
        from_file = cls._read_file(path)
        try:
            return cls.model_validate(from_file | given)
        except pydantic.ValidationError as error:
            # An unknown name is reported first.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            if not problem["loc"]:
                # It comes from `_check`, and is an OptionError that begins with the option's name.
                refusal = problem["ctx"]["error"]
                is_about_file = bool(from_file) and str(refusal).split()[0] not in given
                raise (OptionError(f"{path}: {refusal}") if is_about_file else refusal) from None
            if problem["loc"][0] in given:
                names = [*cls.model_fields, "config", *other_names]
                raise OptionError(explain(problem, names, _NESTED)) from None
            raise OptionError(f"{path}: {explain(problem, list(cls.model_fields), _NESTED)}") from None

    @classmethod
    def _read_file(cls, path: Any) -> dict[str, Any]:
        """The options in a file of probe's or of msprobe's."""
        if path is None:
            return {}
        content = read_mapping(path, "config", 'option names to values, as in: level = "op"')
        if msprobe_config.is_msprobes(content):
            try:
                content = msprobe_config.translate(content)
            except OptionError as error:
                raise OptionError(f"{path}: {error}") from None
        options = {}
        for name, value in content.items():
            keeps_default = name in cls.model_fields and value in _YAML_EMPTY_VALUES
            if not keeps_default:
                options[name] = value
        return options


_NESTED: dict[str, type[pydantic.BaseModel]] = {
    "shards": Shards,
    "replicas": Replicas,
    "kernels": Kernels,
    "monitors": Monitors,
    "attention": Attention,
    "self_check": SelfCheck,
    "webhook": Webhook,
    "prometheus": Prometheus,
}


def has_option(path: Any, name: str) -> bool:
    """Whether the file at `path`, if there is one, sets this option."""
    return name in Capture._read_file(path)


def output_of(given: Any, options: Mapping[str, Any]) -> Any:
    """The output that is given, or else the `dump_path` or `output_dir` of an msprobe configuration."""
    path = options.get("config")
    if path is None:
        return given
    content = read_mapping(path, "config", "options to values")
    key = "output_dir" if "output_dir" in content else "dump_path"
    dump_path = content.get(key)
    if not dump_path:
        return given
    if not isinstance(dump_path, str):
        raise OptionError(f"{path}: {key} must be the path of a folder. Put it in quotes.")
    if given is None:
        return dump_path
    if os.path.abspath(str(given)) != os.path.abspath(str(dump_path)):
        logger.warning("the output that is given takes the place of %s in %s", key, path)
    return given
