"""Renders the templates in assets/: the page of a run or a comparison, and the shorter view in a notebook."""

import functools
from collections import defaultdict
from importlib import metadata, resources
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from probe.analysis.aggregation.spread_feeder import is_large
from probe.analysis.finding import Finding
from probe.checks.nonfinite.stages import NUM_LAST_OF_PATH
from probe.checks.weight_sync.judge import WeightSync
from probe.report import evidence, text
from probe.report.overview import attempts, depth, sources, weights, world
from probe.report.page import marks, packing, verdict
from probe.report.progress import reading
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.utils import formatting
from probe.utils.workers import LocalCores, Pool

if TYPE_CHECKING:
    from probe.comparison.runs import Compared

# On all curves of a page. Each takes about 4 bytes there.
MAX_VALUES = 1_400_000
MAX_WORLDS = 8
_SCRIPTS = (
    *("choices", "charts", "heat", "curves", "metrics", "tree"),
    *("weights", "findings", "depth", "refresh", "main"),
)


class Drawn(NamedTuple):
    """What the charts of a run show."""

    overviews: dict[str, world.Overview]
    versions: weights.Versions | None = None
    # Of what is left out.
    notes: tuple[str, ...] = ()


class Refresh(NamedTuple):
    """Of a page that is written again while its job runs. Times are in seconds since the epoch."""

    written_s: float
    drawn_s: float
    # A page that is not replaced by then has been left behind, and stops reloading.
    expires_s: float


def of_run(run: StoredRun, findings: list[Finding], max_segments: int | None = None, pool: Pool | None = None) -> str:
    """The page of a run. One of more than `max_segments` gets only its findings."""
    if max_segments is not None and sum(rank.segments.count() for rank in _drawn_ranks(run)) > max_segments:
        note = "This run is large, so its charts are left to the command probe report."
        return of_drawn(run, findings, Drawn({}, notes=(note,)))
    return of_drawn(run, findings, draw(run, findings, pool))


def draw(run: StoredRun, findings: list[Finding], pool: Pool | None = None) -> Drawn:
    """Reads the whole run. Its files may be anyone's, and hold values that no recorder writes."""
    names = _drawn_worlds(run)
    notes = []
    if len(run.worlds) > MAX_WORLDS:
        notes.append(f"Only the first {MAX_WORLDS} worlds are drawn.")
    overviews = {}
    with reading("drawing the run", _drawn_ranks(run)):
        for name in names:
            try:
                ranks = run.worlds[name]
                own_pool = (pool or LocalCores()) if is_large(ranks) else None
                overviews[name] = world.of_stored(ranks, _of_world(findings, name), MAX_VALUES // len(names), own_pool)
            except Exception as error:
                notes.append(f"The rows of world {name} could not be drawn ({formatting.error_summary(error)}).")
    versions = None
    try:
        versions = weights.of_timeline(WeightSync().timeline(run))
    except Exception as error:
        notes.append(f"The weight versions could not be drawn ({formatting.error_summary(error)}).")
    return Drawn(overviews, versions, tuple(notes))


def of_drawn(run: StoredRun, findings: list[Finding], drawn: Drawn, refresh: Refresh | None = None) -> str:
    """The page of a run that has been read already."""
    chart_data = []
    sections = []
    # By the id of a finding, the section and the choice that show it.
    links: dict[int, tuple[str, str]] = {}
    if drawn.versions:
        links = {id(finding): ("weights", "") for finding in findings if _is_of_sync(finding)}
    for index, (name, overview) in enumerate(drawn.overviews.items()):
        own_findings = _of_world(findings, name)
        ranks = {rank.keys.rank for rank in run.worlds[name]}
        leading = []
        for finding in own_findings[: verdict.MAX_FINDINGS]:
            if finding.severity != "info" and (mark := marks.of_finding(finding, overview, ranks)):
                links.setdefault(id(finding), (f"heat-{index}", mark.choice(index)))
                leading.append(mark)
        chart_data.append(_world_data(overview, leading[: world.NUM_FINDINGS], len(ranks)))
        section = {
            "name": name if len(run.worlds) > 1 else None,
            "overview": overview,
            "culprits": _root_cause_ranks(own_findings),
            "endings": _endings(run.worlds[name]),
        }
        sections.append(section)
    data = {
        "worlds": chart_data,
        "sources": {name: layer._asdict() for name, layer in sources.LAYERS.items()},
        "curve_queries": sources.CURVE_QUERIES,
        "versions": drawn.versions and drawn.versions.lines,
        "refresh": refresh and refresh._asdict(),
    }
    values = {"worlds": sections, "drawn": drawn, "links": links, "attempts": attempts.of_run(run, findings)}
    return _page("run.html", findings, data, attempt=run.attempt, **values, **_about_run(run, findings))


def of_comparison(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    """The page of a comparison."""
    table = compared.table
    worlds = depth.of_worlds(table)
    about = _about_comparison(compared, run, reference)
    differing = table.filter(np.isin(table["status"].to_numpy(), ("cause", "consequence")))
    values = {"compared": compared, "differing": differing, "worlds": worlds, "links": {}}
    return _page("comparison.html", compared.findings, {"compared": worlds}, **values, **about)


def run_in_notebook(run: StoredRun, findings: list[Finding]) -> str:
    """The findings as HTML with no script."""
    return _render("notebook.html", cards=verdict.cards(findings), **_about_run(run, findings))


def comparison_in_notebook(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    """The findings as HTML with no script."""
    about = _about_comparison(compared, run, reference)
    return _render("notebook.html", cards=verdict.cards(compared.findings), **about)


def _drawn_worlds(run: StoredRun) -> list[str]:
    return [name for name, ranks in run.worlds.items() if ranks][:MAX_WORLDS]


def _drawn_ranks(run: StoredRun) -> list[StoredRank]:
    return [rank for name in _drawn_worlds(run) for rank in run.worlds[name]]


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
    """Without those on weight syncs, whose step is one world's and whose ranks are another's."""
    return [own for own in findings if own.evidence.get("world", name) == name and not _is_of_sync(own)]


def _is_of_sync(finding: Finding) -> bool:
    return "trainer_world" in finding.evidence or finding.kind in ("log_probs_differ", "nonfinite_output")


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


def _world_data(overview: world.Overview, leading: list[marks.Mark], num_ranks: int) -> dict[str, Any]:
    """What the page's scripts get of one world."""
    names = {key.name for key in overview.modules.keys}
    types = {name: kind.rpartition(".")[2] for name, kind in overview.topology.types.items() if name in names}
    return {
        "num_ranks": num_ranks,
        "rows": overview.rows.spans,
        "steps": overview.steps,
        "layers": {name: layer._asdict() for name, layer in overview.layers.items()},
        "modules": overview.modules._asdict(),
        "monitors": overview.monitors._asdict(),
        "scalars": overview.scalars._asdict(),
        "costs": overview.costs._asdict(),
        "types": types,
        "marks": [mark._asdict() for mark in leading],
    }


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
    environment.globals["id_of"] = id
    environment.globals["NUM_LAST_OF_PATH"] = NUM_LAST_OF_PATH
    environment.filters["number"] = _number
    environment.filters["whole"] = lambda value: "" if value is None else value
    return environment


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
