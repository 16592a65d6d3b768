"""A run, as users hold it."""

import contextlib
import difflib
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
from numpy.typing import NDArray

from probe import _import, _pages
from probe.analysis import offline
from probe.analysis.check import Check
from probe.analysis.diagnosis import Verdict
from probe.analysis.finding import Finding, by_severity, findings_table, has_error, is_fault
from probe.analysis.rule_options import NO_OPTIONS, RuleOptions
from probe.checks import registry, restarts, user_checks
from probe.checks.nonfinite import zoom
from probe.checks.weight_sync.judge import WeightSync
from probe.report import text
from probe.report.progress import reading
from probe.storage import layout, unranked
from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.storage.reader.tensor_index import SavedTensor, saved_tensors
from probe.storage.remote import stores
from probe.utils.errors import ProbeError
from probe.utils.globs import matches
from probe.utils.workers import Pool
from probe.worker_hooks.config import Capture

# What `Run.tensor` gives when no role is asked for.
_MAIN_ROLES = ("output", "value", "updated", "parameter", "initial", "buffer", "loss")


class Run:
    """A finished, crashed or running job, as it was when opened. `probe.open` and `probe.ray.launch` make one."""

    def __init__(
        self,
        stored_run: StoredRun,
        results: list[Any] | None = None,
        checks: Sequence[Check] = (),
        rules: RuleOptions = NO_OPTIONS,
        *,
        resumes: bool = False,
        pool: Pool | None = None,
    ) -> None:
        self._resumes = resumes
        self._pool = pool
        self._stored = stored_run
        self._checks = checks
        self._rules = rules
        #: A folder, or a URI without its credentials and options.
        self.path: Any = getattr(stored_run.store, "source", stored_run.store.path)
        #: What `train_fn` returned, by rank. It is not stored, so an opened run has none.
        self.results: list[Any] = results or []
        self._report_path: Any = None

    @cached_property
    def findings(self) -> list[Finding]:
        """Errors first, and the root cause at index 0."""
        findings = offline.findings_of(self._stored, self._verdicts)
        findings = WeightSync(self._rules).final(self._stored, findings)
        findings = by_severity(findings + restarts.findings(self._stored, resumes=self._resumes))
        if zoomed := self._zoomed:
            return zoom.merge(findings, zoomed.findings)
        return findings

    @property
    def ok(self) -> bool:
        """No error was found. A check that failed is an error, and so is a run of which nothing could be read.

        Warnings, as about some missing records, leave this true.
        """
        return not has_error(self.findings)

    def records(self) -> ds.Dataset:
        """One row per observed tensor."""
        return dataset(self._stored, "records")

    def sql(self, query: str) -> pa.Table:
        """Run DuckDB SQL over the run's tables, and the views `aligned`, `series`, `weight_versions` and `findings`."""
        from probe.analysis import sql

        judged = {
            "findings": lambda: findings_table(self.findings),
            "weight_versions": lambda: WeightSync().timeline(self._stored),
        }
        return sql.query(self._stored, judged, query)

    def report(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Write the page, one HTML file that needs no network, and return its path. By default it goes into the run."""
        return self._write_report(path)

    def tensor(
        self,
        name: str,
        *,
        rank: int = 0,
        step: int | None = None,
        role: str | None = None,
        slot: str | None = None,
        world: str | None = None,
    ) -> NDArray[Any]:
        """The first saved tensor of a module, operator, parameter or `probe.save` name. Outputs go before inputs."""
        wanted = {"step": step, "role": role, "slot": None if slot is None else str(slot)}
        wanted = {column: value for column, value in wanted.items() if value is not None}
        saved = saved_tensors(self._stored, self._rank(rank, world))
        named = _named(saved, name, rank)
        found = [tensor for tensor in named if wanted.items() <= tensor.record.items()]
        if not found:
            available = {column: _some_values(named, column) for column in wanted}
            raise ProbeError(f"{name} is saved on rank {rank}, but only with {available}.")
        for main_role in _MAIN_ROLES:
            for tensor in found:
                if tensor.record["role"] == main_role and tensor.record["step"] == found[0].record["step"]:
                    return tensor.load()
        return found[0].load()

    def batch(
        self, *, rank: int | None = None, step: int | None = None, world: str | None = None
    ) -> dict[str, NDArray[Any]]:
        """The inputs and random state that a replay or `keep_batches` saved; by default, those of the first error."""
        if rank is None or step is None:
            replayed = (finding for finding in self.findings if {"replay", "samples"} & finding.evidence.keys())
            error = next(filter(is_fault, self.findings), None) or next(replayed, None)
            if rank is None:
                rank = error.ranks[0] if error and error.ranks else 0
            if error is not None:
                step = error.step if step is None else step
                world = world or error.evidence.get("world")
        kept = saved_tensors(self._stored, self._rank(rank, world), ds.field("kind") == "batch")
        if batch := _load_batch([tensor for tensor in kept if tensor.record["step"] == step]):
            return batch
        steps = sorted({tensor.record["step"] for tensor in kept})
        fix = (
            f"It has steps {steps}."
            if steps
            else "A replay saves the batch of a bad step, and keep_batches does at any error."
        )
        raise ProbeError(f"rank {rank} saved no batch of step {step}. {fix}")

    def __getstate__(self) -> dict[str, Any]:
        """A check that has run holds the whole analysis, and its findings are all that is needed of it."""
        if "_verdicts" in vars(self):
            return vars(self) | {"_checks": ()}
        return vars(self)

    def __repr__(self) -> str:
        return text.verdict(self.findings, self._stored, self._report_path)

    def _repr_html_(self) -> str:
        from probe.report.page import pages

        return pages.run_in_notebook(self._stored, self.findings)

    def _write_report(self, path: str | os.PathLike[str] | None, max_segments: int | None = None) -> Any:
        from probe.report.page import pages

        stored_run = self._stored
        self._report_path = _pages.write(
            lambda: pages.of_run(stored_run, self.findings, max_segments, self._pool), path, stored_run, "report"
        )
        return self._report_path

    @cached_property
    def _verdicts(self) -> dict[str, Verdict]:
        """By world."""
        with reading("judging the run", self._stored.ranks):
            return registry.judge_run(self._stored, self._checks, self._rules, resumes=self._resumes, pool=self._pool)

    @property
    def _zoomed(self) -> "Run | None":
        store = self._stored.store
        with contextlib.suppress(OSError, ProbeError):
            if store.exists(layout.ZOOM / layout.MANIFEST):
                return Run(StoredRun(stores.below(store, layout.ZOOM)))
        return None

    def _rank(self, number: int, world: str | None = None) -> StoredRank:
        worlds = self._stored.worlds
        if world not in worlds and (world is not None or len(worlds) > 1):
            raise ProbeError(f"{self.path} has the worlds {', '.join(worlds)}. Give one of them as world.")
        for rank in worlds.get(world or "", self._stored.ranks):
            if rank.keys.rank == number:
                return rank
        raise ProbeError(f"{self.path} has no rank {number}.")


def _named(saved: list[SavedTensor], name: str, rank: int) -> list[SavedTensor]:
    """Those with exactly this name, or else those that it matches as a pattern."""
    if exact := [tensor for tensor in saved if tensor.record["name"] == name]:
        return exact
    if matching := [tensor for tensor in saved if matches(name, tensor.record["name"], or_inside=False)]:
        return matching
    close = difflib.get_close_matches(name, {tensor.record["name"] for tensor in saved}, 1)
    fix = f"Did you mean {close[0]!r}?" if close else 'Record with task="tensor", or list the name in save.'
    raise ProbeError(f"rank {rank} saved no tensor named {name!r}. {fix}")


def _some_values(tensors: list[SavedTensor], column: str) -> list[Any]:
    return sorted({tensor.record[column] for tensor in tensors})[:10]


def _load_batch(tensors: list[SavedTensor]) -> dict[str, NDArray[Any]]:
    """By names such as `input.0`, and `input#2.0` for the step's second call of a model."""
    batch = {}
    call_numbers: dict[int, int] = {}
    for tensor in tensors:
        record = tensor.record
        number = call_numbers.setdefault(record["call"], len(call_numbers) + 1)
        role = record["role"] if number == 1 else f"{record['role']}#{number}"
        batch[f"{role}.{record['slot']}"] = tensor.load()
    return batch


class LaunchError(ProbeError):
    """A rank raised, died or hung. `run` holds what was recorded, and its first finding names the rank at fault."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.run)


def open(
    path: str | os.PathLike[str],
    *,
    attempt: int | None = None,
    checks: Sequence[Check | type[Check]] = (),
    silence: str | Sequence[str] = (),
    as_errors: str | Sequence[str] = (),
) -> Run:
    """Open a run's latest attempt, the given one, or an msprobe dump. It needs no framework, and writes nothing.

    `checks` are your own `probe.Check`s. They run along with the built-in ones when the findings are first asked for.
    `silence` and `as_errors` name rules about silent errors, and win over what the job was recorded with.
    """
    if not isinstance(path, str | os.PathLike):
        raise ProbeError(f"path must be a run's folder or URI, not a {type(path).__name__}.")
    own_checks = user_checks.validated(checks)
    options = Capture.from_options({"silence": silence, "as_errors": as_errors})
    return Run(stored_at(path, attempt), checks=own_checks, rules=RuleOptions(options.silence, options.as_errors))


def stored_at(path: str | os.PathLike[str], attempt: int | None) -> StoredRun:
    address = re.sub(rf"/{re.escape(layout.MANIFEST.name)}(?=$|\?)", "/", f"{os.fspath(path)}")
    if address == layout.MANIFEST.name:
        address = "."
    store = _import.opened(stores.at(address))
    if attempt is None:
        store = unranked.latest_start(store)
    return StoredRun(store, attempt)
