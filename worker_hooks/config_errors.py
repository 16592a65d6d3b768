"""Words the errors about wrong options: which one, what is wrong with it, and what was probably meant."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from probe.utils import limits
from probe.utils.errors import OptionError

MAX_SHOWN_CHARS = 80

# The options that have options of their own, and the model of those.
NestedModels = Mapping[str, type[pydantic.BaseModel]]


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(str(word).strip().lower()[:100], choices, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return the value of the option `name`, or raise `OptionError` if it is none of the choices."""
    if not isinstance(value, str) or value not in choices:
        limits.check_size(name, value)
        raise OptionError(f"{name} can't be {value!r:.{MAX_SHOWN_CHARS}}. {suggest(value, choices)}")
    return value


def explain(problem: Mapping[str, Any], names: list[str], nested: NestedModels) -> str:
    """One of pydantic's validation errors as a message for the user. `names` are the top-level options."""
    option, *inner = problem["loc"]
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return _explain_unknown(problem["loc"], names, nested)
    if problem["type"] == "missing":
        return f"an entry of {option} has no {inner[-1]!r}. Add it."

    if option in nested:
        keys = [part for part in inner if isinstance(part, str)]
        option = ".".join([option, *keys])
    # A webhook's URL is a secret.
    shown = "this value" if option in ("webhook", "webhook.url") else _show(problem["input"])
    if problem["type"] == "literal_error":
        choices = re.findall("'(.*?)'", problem["ctx"]["expected"])
        return f"{option} can't be {shown}. {suggest(problem['input'], choices)}"
    if option == "scope":
        return "scope takes two names, the first and the last module to record, as in ['blocks.2', 'blocks.5']."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{option} can't be {shown}: {reason[0].lower()}{reason[1:]}{'' if reason.endswith('?') else '.'}"


def _explain_unknown(location: tuple[Any, ...], names: list[str], nested: NestedModels) -> str:
    *parents, unknown = location
    if "attention" in parents:
        names = list(nested["attention"].model_fields)
    elif parents:
        names = list(nested[parents[0]].model_fields)
    return f"unknown option {unknown!r:.{MAX_SHOWN_CHARS}}. {suggest(unknown, names)}"


def _show(value: Any) -> str:
    if isinstance(value, str | int | float | None):
        return repr(value)[:MAX_SHOWN_CHARS]
    return "this value"
