"""The argument `checks` of `launch`, `attach` and `open`."""

import copy
import inspect
import pickle
from collections.abc import Sequence

from probe.analysis.check import Check, name_of
from probe.storage.signals import SIGNALS
from probe.utils import formatting
from probe.utils.errors import OptionError

_EXAMPLE = "as in checks=[MyCheck()], where MyCheck subclasses probe.Check"


def validated(checks: object) -> list[Check]:
    """Takes a list of checks, or of classes that need no arguments."""
    if checks is None:
        return []
    if not isinstance(checks, list | tuple):
        raise OptionError(f"checks must be a list, {_EXAMPLE}. It is a {type(checks).__name__}.")
    instances = list(map(_instance, checks))
    for check in instances:
        _check_signals(check)
    return instances


def copies(checks: Sequence[Check]) -> list[Check]:
    """Each world of a run needs checks with a state of their own."""
    try:
        return copy.deepcopy(list(checks))
    except Exception as error:
        raise OptionError(
            f"the checks can't be copied for each world of this run ({formatting.error_summary(error)}). "
            "Create locks, open files and connections when update is first called."
        ) from None


def unpickled(pickled: bytes | None) -> list[Check] | None:
    """None if they can't be loaded in this process. Hangs must still be found, and the job runs these at its end."""
    try:
        return [] if pickled is None else pickle.loads(pickled)
    except Exception:
        return None


def _instance(given: object) -> Check:
    if isinstance(given, Check):
        return given
    if not (inspect.isclass(given) and issubclass(given, Check)):
        raise OptionError(f"checks can't hold {given!r:.100}. Give objects, {_EXAMPLE}.")
    try:
        return given()
    except TypeError as error:
        raise OptionError(f"the check {given.__name__} can't be made ({error}). Give an object, {_EXAMPLE}.") from None


def _check_signals(check: Check) -> None:
    signals = check.signals
    if not isinstance(signals, list | tuple | set | frozenset) or not all(signal in SIGNALS for signal in signals):
        raise OptionError(
            f"{name_of(check)}.signals can't be {signals!r:.100}. Give a tuple of some of: {', '.join(SIGNALS)}."
        )
