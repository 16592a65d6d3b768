"""`probe.compare`, and the `Comparison` that it returns."""

import functools
import html
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from probe import _pages, _run
from probe.analysis.finding import Finding, has_error
from probe.comparison import runs
from probe.comparison.checkpoints import verdict
from probe.interop.checkpoints import folders
from probe.report import export, text
from probe.report.progress import progress, reading
from probe.storage.reader.stored_run import StoredRun
from probe.utils import limits
from probe.utils.errors import OptionError
from probe.utils.ranges import Ranges
from probe.worker_hooks.config_files import read_mapping

RunOrPath = _run.Run | str | os.PathLike[str]
NO_PAGE = "a comparison of checkpoints has no page. Export its table, as with probe compare -o table.xlsx."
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


class CheckpointComparison(Comparison):
    """The comparison of two checkpoints. It has no steps, and no page."""

    def __init__(self, compared: runs.Compared, run: Path, reference: Path) -> None:
        self._compared = compared
        self._paths = (run, reference)
        self.findings = compared.findings
        self.table = compared.table
        self.unmatched = compared.unmatched

    def report(self, path: str | os.PathLike[str] | None = None) -> Any:
        raise OptionError(NO_PAGE)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def __repr__(self) -> str:
        return text.comparison_of_checkpoints(self._compared, *self._paths)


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
    All three may be checkpoints in place of runs.
    """
    if names is not None and not isinstance(names, Mapping):
        names = read_mapping(names, "names", 'names in the run to those in the reference, as in: "ffn" = "mlp"')
    limits.check_size("names", names)
    limits.check_size("steps", steps)
    rules = _flatten(names or {})
    if folders.is_checkpoint(run) or folders.is_checkpoint(reference):
        if steps is not None:
            raise OptionError("a checkpoint has no steps. Leave steps out.")
        return _compare_checkpoints(run, reference, noise, rules)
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


def _compare_checkpoints(run: Any, reference: Any, noise: Any, rules: Mapping[str, str]) -> Comparison:
    own = _open_checkpoint(run)
    theirs = _open_checkpoint(reference)
    rerun = None if noise is None else _open_checkpoint(noise)
    with progress("comparing the checkpoints", sum(map(verdict.num_elements, own.tensors.values()))) as advance:
        compared = verdict.compare(own, theirs, rerun, rules, advance)
    return CheckpointComparison(compared, own.path, theirs.path)


def _open_checkpoint(given: Any) -> folders.Checkpoint:
    if not folders.is_checkpoint(given):
        name = given.path if isinstance(given, _run.Run) else given
        raise OptionError(
            f"{name!s:.200} is no checkpoint, and a checkpoint compares only with another. "
            "Give a local .safetensors, .pt, .pth, .bin or .ckpt file, or a folder of those or with a .metadata."
        )
    return folders.open(given)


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
