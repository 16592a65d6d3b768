"""The `evidence` of a comparison's findings, by kind. The kinds that have no class here have no evidence.

Where a run has several worlds, the evidence of a finding about one of them also has the key `world`.
"""

from typing import TypedDict


class SettingChangeEvidence(TypedDict):
    """A setting, and its values in the two runs as text."""

    name: str
    run: str
    reference: str


class CauseEvidence(TypedDict, total=False):
    """The part of a `difference`'s evidence that depends on its cause."""

    # For a cause in one tensor. A partial sum has no `difference`.
    difference: str
    name: str
    role: str
    slot: str
    # Where that tensor has a distance.
    distance: float
    factor: float | None
    # For the cause "hyperparameters".
    hyperparameters: list[SettingChangeEvidence]
    # For the cause "missing": the parameters that have a gradient in only one run.
    parameters: list[str]


class DifferenceEvidence(CauseEvidence):
    """The evidence of the kind `difference`."""

    cause: str
    num_consequences: int
    first_consequences: list[str]


class ConfigurationEvidence(TypedDict):
    """The evidence of the kind `configuration`."""

    changes: list[SettingChangeEvidence]
