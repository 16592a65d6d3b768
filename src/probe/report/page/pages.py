"""Makes the pages."""

import functools
from collections import defaultdict
from importlib import metadata, resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from probe.analysis import offline
from probe.analysis.finding import Finding
from probe.report import text
from probe.report.overview import depth, world
from probe.report.page import packing, verdict
from probe.report.progress import reading
from probe.storage.reader.stored_run import StoredRank, StoredRun
from probe.utils import formatting

if TYPE_CHECKING:
    from probe.comparison.runs import Compared

# On all curves of a page. Each takes under 4 bytes there.
MAX_VALUES = 1_400_000
MAX_WORLDS = 8
_SCRIPTS = ("charts", "heat", "curves", "tree", "findings", "depth", "main")


def of_run(run: StoredRun, findings: list[Finding], max_segments: int | None = None) -> str:
    """A run of more than `max_segments` gets only its findings."""
    worlds = dict([each for each in run.worlds.items() if each[1]][:MAX_WORLDS])
    num_segments = sum(rank.segments.count() for ranks in worlds.values() for rank in ranks)
    notes = [f"Only the first {MAX_WORLDS} worlds are drawn."] * (len(run.worlds) > MAX_WORLDS)
    if max_segments is not None and num_segments > max_segments:
        worlds, notes = {}, ["This run is large, so its charts are left to the command probe report."]
    overviews = {}
    with reading("drawing the run", [rank for ranks in worlds.values() for rank in ranks]):
        for name, ranks in worlds.items():
            try:
                overviews[name] = world.of_stored(ranks, _of_world(findings, name), MAX_VALUES // len(worlds))
            except Exception as error:  # the files may be anyone's, and hold values that no recorder writes
                notes.append(f"The rows of world {name} could not be drawn ({offline.reason(error)}).")
    return of_overviews(run, findings, overviews, notes)


def of_overviews(
    run: StoredRun, findings: list[Finding], overviews: dict[str, world.Overview], notes: list[str]
) -> str:
    data = {"worlds": [_world_data(each, _of_world(findings, name)) for name, each in overviews.items()]}
    worlds = [
        {
            "name": name if len(run.worlds) > 1 else None,
            "overview": overview,
            "culprits": {
                each for found in _of_world(findings, name)[:1] if found.severity == "error" for each in found.ranks
            },
            "endings": _endings(run.worlds[name]),
        }
        for name, overview in overviews.items()
    ]
    return _page("run.html", findings, data, _about_run(run, findings), worlds=worlds, notes=notes)


def of_comparison(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    table = compared.table
    data = {"depth": depth.by_depth(table, compared.findings), "by_step": depth.by_step(table)} if table else {}
    about = _about_comparison(compared, run, reference)
    differing = table.filter(np.isin(table["status"].to_numpy(), ("cause", "consequence")))
    return _page("comparison.html", compared.findings, data, about, compared=compared, differing=differing)


def run_in_notebook(run: StoredRun, findings: list[Finding]) -> str:
    return _render("notebook.html", told=verdict.told(findings), **_about_run(run, findings))


def comparison_in_notebook(compared: "Compared", run: StoredRun, reference: StoredRun) -> str:
    about = _about_comparison(compared, run, reference)
    return _render("notebook.html", told=verdict.told(compared.findings), **about)


def _about_run(run: StoredRun, findings: list[Finding]) -> dict[str, Any]:
    facts = {"run": text.address(run), "ranks": f"{len(run.ranks):,}"}
    for manifest in (rank.manifest for rank in run.ranks[:1]):
        facts |= {"level": manifest.config.get("level", "module"), "device": manifest.device or ""}
        facts |= {"imported from": manifest.imported_from or "", **manifest.versions}
    return {"all_clear": text.all_clear(findings, run), "facts": facts}


def _about_comparison(compared: "Compared", run: StoredRun, reference: StoredRun) -> dict[str, Any]:
    facts = {"run": text.address(run), "reference": text.address(reference)}
    return {"all_clear": text.all_alike(compared, run), "facts": facts}


def _of_world(findings: list[Finding], name: str) -> list[Finding]:
    return [each for each in findings if each.evidence.get("world", name) == name]


def _endings(ranks: list[StoredRank]) -> dict[tuple[str, str], list[int]]:
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in ranks:
        found[rank.manifest.host, rank.manifest.ending.state].append(rank.keys.rank)
    return found


def _world_data(overview: world.Overview, findings: list[Finding]) -> dict[str, Any]:
    shown = [each for each in findings if each.severity != "info" and each.step is not None][: world.NUM_FINDINGS]
    names = {name for name, _ in overview.modules.keys}
    return {
        "rows": overview.rows.spans,
        "layers": {name: layer._asdict() for name, layer in overview.layers.items()},
        "modules": overview.modules._asdict(),
        "monitors": overview.monitors._asdict(),
        "types": {name: kind.rpartition(".")[2] for name, kind in overview.topology.types.items() if name in names},
        "marks": [
            {"kind": each.kind, "step": each.step, "ranks": each.ranks[: world.NUM_CULPRITS], "where": each.where}
            for each in shown
        ],
    }


def _page(template: str, findings: list[Finding], data: dict[str, Any], about: dict[str, Any], **values: Any) -> str:
    told = verdict.told(findings)
    data["findings"] = [
        {"graph": verdict.wait_graph(each.finding) if each.finding.evidence.get("waits") else None}
        | {"distances": each.finding.evidence.get("distances")}
        for each in told
    ]
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    library, library_digest = packing.chart_library()
    return _render(
        template,
        told=told,
        num_findings=len(findings),
        version=metadata.version("rankprobe"),
        script=script,
        digests=f"{library_digest} {packing.digest(script.encode())}",
        packed=dict(zip(("library", "data", "floats"), (library, *packing.pack(data)), strict=True)),
        **about,
        **values,
    )


def _render(template: str, **values: Any) -> str:
    """A name may hold what UTF-8 can't."""
    return _environment().get_template(template).render(values).encode(errors="backslashreplace").decode()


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
    environment.filters["number"] = lambda value: "" if value is None else f"{value:.4g}"
    return environment
