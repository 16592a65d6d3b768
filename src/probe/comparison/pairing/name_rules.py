"""The user's rules that map names in the run to names in the reference: the argument `names` of `probe.compare`."""

from collections.abc import Mapping
from typing import NamedTuple

from probe.utils.errors import OptionError

MAX_RULES = 10_000
_EXAMPLE = 'as in {"blocks.*.ffn": "layers.*.mlp"}'


class _Rule(NamedTuple):
    """Both names are split at their dots."""

    old: list[str]
    new: list[str]

    def matches_start(self, parts: list[str]) -> bool:
        if len(parts) < len(self.old):
            return False
        return all(pattern in ("*", part) for part, pattern in zip(parts, self.old, strict=False))

    def replacement(self, parts: list[str]) -> list[str]:
        """Each `*` in the new name gets what the next `*` in the old name has matched."""
        matched = [part for part, pattern in zip(parts, self.old, strict=False) if pattern == "*"]
        replaced = []
        for part in self.new:
            if part == "*":
                replaced.append(matched.pop(0))
            else:
                replaced.append(part)
        return replaced


class NameRules:
    """Renames when called. A rule replaces whole parts of a name, anywhere in it, and `*` stands for one part."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        if len(rules) > MAX_RULES:
            raise OptionError(f"names has {len(rules):,} rules, and the limit is {MAX_RULES:,}. Join them with *.")
        self._rules = [_parse_rule(old, new) for old, new in rules.items()]
        # The longest rule that matches wins.
        self._rules.sort(key=lambda rule: -len(rule.old))
        # The rules that have matched no name so far.
        self.unused = {".".join(rule.old) for rule in self._rules}

    def __call__(self, name: str) -> str:
        parts = name.split(".")
        renamed = []
        while parts:
            for rule in self._rules:
                if rule.matches_start(parts):
                    self.unused.discard(".".join(rule.old))
                    renamed += rule.replacement(parts)
                    del parts[: len(rule.old)]
                    break
            else:
                renamed.append(parts.pop(0))
        return ".".join(renamed)


def _parse_rule(old: object, new: object) -> _Rule:
    if not isinstance(old, str) or not isinstance(new, str) or not old.strip():
        raise OptionError(f"names must map a name in the run to one in the reference, {_EXAMPLE}. {old!r:.80} doesn't.")
    rule = _Rule(_split(old), _split(new))
    for part in rule.old + rule.new:
        if not part or ("*" in part and part != "*"):
            raise OptionError(f"names can't map {old!r:.80} to {new!r:.80}. Give whole parts of names, {_EXAMPLE}.")
    if rule.new.count("*") > rule.old.count("*"):
        raise OptionError(f"names can't map {old!r:.80} to {new!r:.80}, which has more *. Write it {_EXAMPLE}.")
    return rule


def _split(name: str) -> list[str]:
    if not name.strip():
        return []
    return name.strip().split(".")
