"""Renders the templates in assets/: the page of a run or a comparison, and the shorter view in a notebook."""

import functools
from collections import defaultdict
from importlib import metadata, resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from probe.analysis.aggregation.spread_feeder import is_large
from probe.analysis.finding import Finding
from probe.report import evidence, text
from probe.report.overview import depth, world
from probe.report.page import packing, verdict
from probe.report.progress import reading
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.utils import formatting
from probe.utils.workers import LocalCores, Pool

if TYPE_CHECKING:
    from probe.comparison.runs import Compared

# On all curves of a page. Each takes under 4 bytes there.
MAX_VALUES = 1_400_000
MAX_WORLDS = 8
_SCRIPTS = ("charts", "heat", "curves", "tree", "findings", "depth", "main")


def of_run(run: StoredRun, findings: list[Finding], max_segments: int | None = None, pool: Pool | None = None) -> str:
    """The page of a run. One of more than `max_segments` gets only its findings."""
    names = [name for name, ranks in run.worlds.items() if ranks][:MAX_WORLDS]
    drawn_ranks = []
    for name in names:
        drawn_ranks += run.worlds[name]
    if max_segments is not None and sum(rank.segments.count() for rank in drawn_ranks) > max_segments:
        note = "This run is large, so its charts are left to the command probe report."
        return of_overviews(run, findings, {}, [note])

    notes = []
    if len(run.worlds) > MAX_WORLDS:
        notes.append(f"Only the first {MAX_WORLDS} worlds are drawn.")
    overviews = {}
    with reading("drawing the run", drawn_ranks):
        for name in names:
            try:
                ranks = run.worlds[name]
                own_pool = (pool or LocalCores()) if is_large(ranks) else None
                overviews[name] = world.of_stored(ranks, _of_world(findings, name), MAX_VALUES // len(names), own_pool)
            except Exception as error:  # the files may be anyone's, and hold values that no recorder writes
                notes.append(f"The rows of world {name} could not be drawn ({formatting.error_summary(error)}).")
    return of_overviews(run, findings, overviews, notes)


def of_overviews(
    run: StoredRun, findings: list[Finding], overviews: dict[str, world.Overview], notes: list[str]
) -> str:
    """The page of a run whose worlds have been read already."""
    chart_data = []
    sections = []
    for name, overview in overviews.items():
        own_findings = _of_world(findings, name)
        chart_data.append(_world_data(overview, own_findings))
        section = {
            "name": name if len(run.worlds) > 1 else None,
            "overview": overview,
            "culprits": _root_cause_ranks(own_findings),
            "endings": _endings(run.worlds[name]),
        }
        sections.append(section)
    about = _about_run(run, findings)
    return _page("run.html", findings, {"worlds": chart_data}, worlds=sections, notes=notes, **about)


def of_comparison(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    """The page of a comparison."""
    table = compared.table
    data: dict[str, Any] = {}
    if table.num_rows:
        data = {"depth": depth.by_depth(table, compared.findings), "by_step": depth.by_step(table)}
    about = _about_comparison(compared, run, reference)
    differing = table.filter(np.isin(table["status"].to_numpy(), ("cause", "consequence")))
    return _page("comparison.html", compared.findings, data, compared=compared, differing=differing, **about)


def run_in_notebook(run: StoredRun, findings: list[Finding]) -> str:
    """The findings as HTML with no script."""
    return _render("notebook.html", cards=verdict.cards(findings), **_about_run(run, findings))


def comparison_in_notebook(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    """The findings as HTML with no script."""
    about = _about_comparison(compared, run, reference)
    return _render("notebook.html", cards=verdict.cards(compared.findings), **about)


def _about_run(run: StoredRun, findings: list[Finding]) -> dict[str, Any]:
    facts = {"run": text.address(run), "ranks": f"{len(run.ranks):,}"}
    if run.ranks:
        manifest = run.ranks[0].manifest
        facts["level"] = manifest.config.get("level", "module")
        facts["device"] = manifest.device or ""
        facts["imported from"] = manifest.imported_from or ""
        facts |= manifest.versions
    return {"all_clear": text.all_clear(findings, run), "facts": facts}


def _about_comparison(compared: "Compared", run: StoredRun, reference: StoredRun) -> dict[str, Any]:
    facts = {"run": text.address(run), "reference": text.address(reference)}
    return {"all_clear": text.all_alike(compared, run), "facts": facts}


def _of_world(findings: list[Finding], name: str) -> list[Finding]:
    return [finding for finding in findings if finding.evidence.get("world", name) == name]


def _root_cause_ranks(findings: list[Finding]) -> set[int]:
    if findings and findings[0].severity == "error":
        return set(findings[0].ranks)
    return set()


def _endings(ranks: list[StoredRank]) -> dict[tuple[str, str], list[int]]:
    """The ranks, by host and by how they have ended."""
    endings: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in ranks:
        endings[rank.manifest.host, rank.manifest.ending.state].append(rank.keys.rank)
    return endings


def _world_data(overview: world.Overview, findings: list[Finding]) -> dict[str, Any]:
    """What the page's scripts get of one world."""
    names = {name for name, _ in overview.modules.keys}
    types = {name: kind.rpartition(".")[2] for name, kind in overview.topology.types.items() if name in names}
    return {
        "rows": overview.rows.spans,
        "layers": {name: layer._asdict() for name, layer in overview.layers.items()},
        "modules": overview.modules._asdict(),
        "monitors": overview.monitors._asdict(),
        "types": types,
        "marks": _marks(findings),
    }


def _marks(findings: list[Finding]) -> list[dict[str, Any]]:
    """Where the charts point out the first findings."""
    marks = []
    for finding in findings:
        if finding.severity != "info" and finding.step is not None:
            ranks = finding.ranks[: world.NUM_CULPRITS]
            marks.append({"kind": finding.kind, "step": finding.step, "ranks": ranks, "where": finding.where})
    return marks[: world.NUM_FINDINGS]


def _page(template: str, findings: list[Finding], data: dict[str, Any], **values: Any) -> str:
    """`data` is for the scripts, and `values` are for the template."""
    cards = verdict.cards(findings)
    packed_data, packed_floats = packing.pack(data | {"findings": [verdict.chart_data(card) for card in cards]})
    library, library_digest = packing.chart_library()
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    return _render(
        template,
        cards=cards,
        num_findings=len(findings),
        version=metadata.version("rankprobe"),
        script=script,
        digests=f"{library_digest} {packing.digest(script.encode())}",
        packed={"library": library, "data": packed_data, "floats": packed_floats},
        **values,
    )


def _render(template: str, **values: Any) -> str:
    html = _environment().get_template(template).render(values)
    # A name may hold what UTF-8 can't.
    return html.encode(errors="backslashreplace").decode()


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("utf-8")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["formatting"] = formatting
    environment.globals["parse_evidence"] = evidence.parse
    environment.filters["number"] = _number
    return environment


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
