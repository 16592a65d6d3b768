"""`probe.compare`, and the `Comparison` that it returns."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from probe import _pages, _run
from probe.analysis.finding import Finding, has_error
from probe.comparison import runs
from probe.report import export, text
from probe.report.progress import reading
from probe.storage.reader.stored_run import StoredRun
from probe.utils import limits
from probe.utils.errors import OptionError
from probe.utils.ranges import Ranges
from probe.worker_hooks.config_files import read_mapping

RunOrPath = _run.Run | str | os.PathLike[str]
_MAX_NAME_LENGTH = 1000


class Comparison:
    """How a run differs from a reference run: findings, and a table of all tensors. `probe.compare` makes one."""

    def __init__(self, compared: runs.Compared, run: StoredRun, reference: StoredRun) -> None:
        self._compared = compared
        self._run = run
        self._reference = reference
        #: Errors first, and the first cause at index 0.
        self.findings: list[Finding] = compared.findings
        #: One row per matched tensor.
        self.table: pa.Table = compared.table
        #: One row per tensor that has no partner, with the reason.
        self.unmatched: pa.Table = compared.unmatched
        self._report_path: Any = None

    @property
    def ok(self) -> bool:
        """Enough was compared, and it differs by no more than rounding."""
        return not has_error(self.findings)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write `table` to a .parquet, .csv, .json or .xlsx file."""
        return export.export(self.table, path)

    def report(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Write the page, and return its path. By default it is `comparison.html` in the run."""
        from probe.report.page import pages

        render = functools.partial(pages.of_comparison, self._compared, self._run, self._reference)
        self._report_path = _pages.write(render, path, self._run, "comparison")
        return self._report_path

    def _repr_html_(self) -> str:
        from probe.report.page import pages

        return pages.comparison_in_notebook(self._compared, self._run, self._reference)

    def __repr__(self) -> str:
        return text.comparison(self._compared, self._run, self._reference, self._report_path)


def compare(
    run: RunOrPath,
    reference: RunOrPath,
    *,
    names: Mapping[str, str] | str | os.PathLike[str] | None = None,
    steps: Any = None,
    noise: RunOrPath | None = None,
) -> Comparison:
    """Find the first place where `run` differs from `reference` by more than rounding explains.

    `names` maps parts of the run's names to the reference's, or is a file that does. `steps` selects steps as the
    capture option does. `noise` is a second healthy run: what it differs by from the reference is allowed.
    """
    if names is not None and not isinstance(names, Mapping):
        names = read_mapping(names, "names", 'names in the run to those in the reference, as in: "ffn" = "mlp"')
    limits.check_size("names", names)
    limits.check_size("steps", steps)
    rules = _flatten(names or {})
    try:
        selected = Ranges.from_option(steps)
    except ValueError as error:
        raise OptionError(f"steps can't be {steps!r:.80}: {error}.") from None
    stored_run = _open_stored(run)
    stored_reference = _open_stored(reference)
    stored_noise = None
    if noise is not None:
        stored_noise = _open_stored(noise)
    with reading("comparing the runs", stored_run.ranks):
        compared = runs.compare(stored_run, stored_reference, stored_noise, rules, selected)
    return Comparison(compared, stored_run, stored_reference)


def _open_stored(run: RunOrPath) -> StoredRun:
    if not isinstance(run, _run.Run):
        run = _run.open(run)
    return run._stored


def _flatten(names: Mapping[Any, Any], prefix: str = "") -> dict[Any, Any]:
    """TOML reads a dotted key without quotes as nested tables. This joins them into one key again."""
    rules = {}
    nested_rules: list[tuple[Any, Any]] = []
    for old, new in names.items():
        name = f"{prefix}{old}" if prefix else old
        if len(str(name)) > _MAX_NAME_LENGTH:
            raise OptionError(f"names has a name of over {_MAX_NAME_LENGTH:,} characters, {name!r:.80}. Shorten it.")
        if isinstance(new, Mapping):
            nested_rules += _flatten(new, f"{name}.").items()
        else:
            rules[name] = new
    for name, new in nested_rules:
        if name in rules:
            raise OptionError(f"names has two rules for {name!r:.80}. Remove one.")
        rules[name] = new
    return rules
