"""Silences the rules about silent errors, or makes their warnings errors, as the user has asked."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from probe.analysis.finding import Finding, revised
from probe.storage import rules
from probe.utils.globs import matches


class RuleOptions(NamedTuple):
    """The options `silence` and `as_errors`."""

    silence: tuple[str, ...] = ()
    as_errors: tuple[str, ...] = ()

    @classmethod
    def of_job(cls, configs: Iterable[Mapping[str, Any]]) -> "RuleOptions":
        """What any rank was given counts for all."""
        found: dict[str, set[str]] = {option: set() for option in cls._fields}
        for config in configs:
            for option, selectors in found.items():
                if isinstance(config.get(option), list | tuple):
                    selectors.update(map(str, config[option]))
        return cls(*(tuple(selectors) for selectors in found.values()))


NO_OPTIONS = RuleOptions()


def apply(findings: Iterable[Finding], *options: RuleOptions) -> list[Finding]:
    """The first of the options that selects a finding decides. Within one, `silence` wins."""
    kept = []
    for finding in findings:
        if finding.kind not in rules.RULES:
            kept.append(finding)
            continue
        deciding = next((given for given in options if _selects([*given.silence, *given.as_errors], finding)), None)
        if deciding is None:
            kept.append(finding)
        elif not _selects(deciding.silence, finding):
            kept.append(revised(finding, severity="error"))
    return kept


def _selects(selectors: Iterable[str], finding: Finding) -> bool:
    """A glob must match the finding's place, or all the parameters or modules that it names."""
    names = finding.evidence.get("parameters") or finding.evidence.get("names") or [finding.where]
    for rule, glob in map(rules.split, selectors):
        if rule not in (finding.kind, "all"):
            continue
        if glob is None or matches(glob, finding.where) or all(matches(glob, name) for name in names):
            return True
    return False
