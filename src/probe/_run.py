"""A run, as users hold it."""

import contextlib
import difflib
import os
import re
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
from numpy.typing import NDArray

from probe import _import, _pages
from probe.analysis import offline
from probe.analysis.finding import Finding, has_error
from probe.checks.nonfinite import zoom
from probe.report import text
from probe.report.progress import reading
from probe.storage import layout
from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.storage.reader.tensor_index import saved_tensors
from probe.storage.remote import stores
from probe.utils.errors import ProbeError
from probe.utils.globs import matches

# What `Run.tensor` gives when no role is asked for.
_MAIN_ROLES = ("output", "value", "updated", "parameter", "initial", "buffer", "loss")


class Run:
    """A finished, crashed or running job, as it was when opened. `probe.open` and `probe.ray.launch` make one."""

    def __init__(self, stored_run: StoredRun, results: list[Any] | None = None) -> None:
        self._stored = stored_run
        #: A folder, or a URI without its credentials and options.
        self.path: Any = getattr(stored_run.store, "source", stored_run.store.path)
        #: What `train_fn` returned, by rank. It is not stored, so an opened run has none.
        self.results: list[Any] = results or []
        self._report_path: Any = None

    @cached_property
    def findings(self) -> list[Finding]:
        """Errors first, and the root cause at index 0."""
        with reading("judging the run", self._stored.ranks):
            findings, closer = offline.diagnose(self._stored), self._zoomed
        return zoom.merge(findings, offline.diagnose(closer._stored)) if closer else findings

    @property
    def ok(self) -> bool:
        """No error was found. Warnings, such as one about missing records, leave this true."""
        return not has_error(self.findings)

    def records(self) -> ds.Dataset:
        """One row per observed tensor."""
        return dataset(self._stored, "records")

    def sql(self, query: str) -> pa.Table:
        """Run DuckDB SQL over the run's tables, and the views `aligned`, `series` and `findings`."""
        from probe.analysis import sql

        return sql.query(self._stored, lambda: self.findings, query)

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
        given = {"step": step, "role": role, "slot": None if slot is None else str(slot)}
        saved = saved_tensors(self._stored, self._rank(rank, world))
        named = [each for each in saved if each.record["name"] == name]
        named = named or [each for each in saved if matches(name, each.record["name"], or_inside=False)]
        found = [each for each in named if all(value in (None, each.record[key]) for key, value in given.items())]
        if found:
            main = [
                each
                for each in found
                if each.record["role"] in _MAIN_ROLES and each.record["step"] == found[0].record["step"]
            ]
            return min(
                main or found[:1], key=lambda each: (*_MAIN_ROLES, each.record["role"]).index(each.record["role"])
            ).load()
        if named:
            has = {
                key: sorted({each.record[key] for each in named})[:10]
                for key, value in given.items()
                if value is not None
            }
            raise ProbeError(f"{name} is saved on rank {rank}, but only with {has}.")
        close = difflib.get_close_matches(name, {each.record["name"] for each in saved}, 1)
        fix = f"Did you mean {close[0]!r}?" if close else 'Record with task="tensor", or list the name in save.'
        raise ProbeError(f"rank {rank} saved no tensor named {name!r}. {fix}")

    def batch(
        self, *, rank: int | None = None, step: int | None = None, world: str | None = None
    ) -> dict[str, NDArray[Any]]:
        """The inputs and random state that `keep_batches` saved; by default, those of the first error."""
        error = self.findings[0] if not self.ok and (rank is None or step is None) else None
        rank = rank if rank is not None else error.ranks[0] if error else 0
        step = step if step is not None else error.step if error else None
        world = world or (error.evidence.get("world") if error else None)
        kept = saved_tensors(self._stored, self._rank(rank, world), ds.field("kind") == "batch")
        batch: dict[str, NDArray[Any]] = {}
        calls: dict[int, int] = {}
        for each in (each for each in kept if each.record["step"] == step):
            number = calls.setdefault(each.record["call"], len(calls))
            batch[f"{each.record['role']}{f'#{number + 1}' if number else ''}.{each.record['slot']}"] = each.load()
        if not batch:
            steps = sorted({each.record["step"] for each in kept})
            fix = f"It has steps {steps}." if steps else "Batches are saved at an error, when keep_batches is set."
            raise ProbeError(f"rank {rank} saved no batch of step {step}. {fix}")
        return batch

    def __repr__(self) -> str:
        return text.verdict(self.findings, self._stored, self._report_path)

    def _repr_html_(self) -> str:
        from probe.report.page import pages

        return pages.run_in_notebook(self._stored, self.findings)

    def _write_report(self, path: str | os.PathLike[str] | None, max_segments: int | None = None) -> Any:
        from probe.report.page import pages

        stored_run = self._stored
        self._report_path = _pages.write(
            lambda: pages.of_run(stored_run, self.findings, max_segments), path, stored_run, "report"
        )
        return self._report_path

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
        found = next((rank for rank in worlds.get(world or "", self._stored.ranks) if rank.keys.rank == number), None)
        if found is None:
            raise ProbeError(f"{self.path} has no rank {number}.")
        return found


class LaunchError(ProbeError):
    """A rank raised, died or hung. `run` holds what was recorded, and its first finding names the rank at fault."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.run)


def open(path: str | os.PathLike[str], *, attempt: int | None = None) -> Run:
    """Open a run's latest attempt, the given one, or an msprobe dump. It needs no framework, and writes nothing."""
    if not isinstance(path, str | os.PathLike):
        raise ProbeError(f"path must be a run's folder or URI, not a {type(path).__name__}.")
    address = re.sub(rf"/{re.escape(layout.MANIFEST.name)}(?=$|\?)", "/", f"{os.fspath(path)}")
    return Run(StoredRun(_import.opened(stores.at("." if address == layout.MANIFEST.name else address)), attempt))
