"""What each chart is called, and where its numbers come from. The page shows each query beside its chart."""

from typing import Literal, NamedTuple

from probe.report.overview.grid import Worst

_IS_BAD = "num_nan > 0 OR num_inf > num_neg_inf"
_STATISTICS = {"largest": "greatest(max, -min)", "norm": "norm", "mean": "mean"}
_CELL = "SELECT world, rank, step"
# By the signal that a step lists, how much of its forward pass it has read. Without any, that is 0.
DETAIL_OF_SIGNAL = {"activations": 1, "modules": 2, "operators": 3}


class Source(NamedTuple):
    """Which records a metric is read from, and which statistic of theirs."""

    kind: str
    role: str
    statistic: str

    @property
    def value(self) -> str:
        """As SQL."""
        return f"if({_IS_BAD}, 'inf'::DOUBLE, {_STATISTICS[self.statistic]})"

    @property
    def rows(self) -> str:
        """As SQL."""
        return f"FROM records WHERE kind = '{self.kind}' AND role = '{self.role}'"


LOSS = Source("backward", "loss", "mean")
GRADIENT = Source("parameter", "grad", "norm")
LOCAL_GRADIENT = Source("parameter", "local_grad", "norm")
ACTIVATION = Source("module", "output", "largest")

# By metric, the curves that each module or parameter gets.
CURVES = {
    "output: largest magnitude": ACTIVATION,
    "output: norm": Source("module", "output", "norm"),
    "gradient of the output: norm": Source("module", "grad_output", "norm"),
    "value before the update: norm": Source("parameter", "parameter", "norm"),
    "value after the update: norm": Source("parameter", "updated", "norm"),
    "gradient before the reduction: norm": LOCAL_GRADIENT,
    "gradient at the update: norm": GRADIENT,
    "saved value: norm": Source("saved", "value", "norm"),
}
# curves.js adds a name and a slot to each.
CURVE_QUERIES = {metric: f"{_CELL}, max({source.value}) AS value {source.rows}" for metric, source in CURVES.items()}


class LayerSource(NamedTuple):
    """One metric of the heat map."""

    title: str
    worst: Worst
    # How values become colours. With `share` and `count`, 0 has none.
    scale: Literal["linear", "log", "share", "count"]
    query: str | None
    # What an infinite value stands for.
    infinite: str = "not finite"
    # Of a count that is only a code: each value's name.
    names: tuple[str, ...] = ()


def _timing(title: str, column: str) -> LayerSource:
    return LayerSource(title, "difference", "linear", f"{_CELL}, {column} AS value FROM timings")


def _memory(place: str) -> LayerSource:
    query = (
        f"{_CELL}, max(max(used)) OVER (PARTITION BY world, rank ORDER BY step) / 1e6 AS value "
        f"FROM ({_CELL}, (data->>'used')::DOUBLE AS used FROM events "
        f"WHERE kind = 'memory' AND (data->>'place') = '{place}' "
        f"UNION ALL {_CELL}, NULL FROM steps) GROUP BY world, rank, step"
    )
    return LayerSource(f"Peak memory on the {place} so far, in MB", "largest", "linear", query)


def _detail_query() -> str:
    cases = [f"WHEN list_contains(signals, '{signal}') THEN {detail}" for signal, detail in DETAIL_OF_SIGNAL.items()]
    return f"{_CELL}, CASE {' '.join(reversed(cases))} ELSE 0 END AS value FROM coverage"


LAYERS = {
    "non_finite": LayerSource(
        "Share of the recorded tensors with NaN or +Inf",
        "largest",
        "share",
        f"{_CELL}, avg(if(({_IS_BAD}) AND role != 'overwritten', 1, 0)) AS value "
        "FROM records WHERE unread IS NULL AND name IS NOT NULL GROUP BY ALL",
    ),
    "replicas": LayerSource("Version of the first replica to diverge (0 is the commonest)", "largest", "count", None),
    "loss": LayerSource(
        "Loss, as the mean over the step's backward passes",
        "difference",
        "linear",
        f"{_CELL}, avg({LOSS.value}) AS value {LOSS.rows} GROUP BY ALL",
    ),
    "gradient": LayerSource(
        "Gradient norm at the update, of what the rank holds",
        "ratio",
        "log",
        f"{_CELL}, sqrt(sum(pow({GRADIENT.value}, 2))) AS value {GRADIENT.rows} GROUP BY ALL",
    ),
    "local_gradient": LayerSource(
        "Gradient norm before the reduction, in the last microbatch",
        "ratio",
        "log",
        f"{_CELL}, arg_max(norm, microbatch) AS value FROM ({_CELL}, coalesce(microbatch, 0) AS microbatch, "
        f"sqrt(sum(pow({LOCAL_GRADIENT.value}, 2))) AS norm {LOCAL_GRADIENT.rows} GROUP BY ALL) GROUP BY ALL",
    ),
    "activation": LayerSource(
        "Largest magnitude in any module's output",
        "ratio",
        "log",
        f"{_CELL}, max({ACTIVATION.value}) AS value {ACTIVATION.rows} GROUP BY ALL",
    ),
    "duration": LayerSource(
        "Seconds for the step",
        "ratio",
        "log",
        f"{_CELL}, (time_ns - began_ns) / 1e9 AS value FROM steps "
        f"JOIN ({_CELL} + 1 AS step, time_ns AS began_ns FROM steps) USING (world, rank, step)",
    ),
    "communication": LayerSource(
        "Seconds from issue to completion, summed over the collectives",
        "ratio",
        "log",
        f"{_CELL}, sum(completed_ns - time_ns) / 1e9 AS value FROM aligned GROUP BY ALL",
        infinite="a call has not completed",
    ),
    "waited_s": _timing("Seconds spent waiting for peers", "waited_s"),
    "between_passes_s": _timing("Seconds between the passes, as for loading data", "between_passes_s"),
    "gc_s": _timing("Seconds in garbage collection", "gc_s"),
    "input_numel": _timing("Elements in the model's inputs", "input_numel"),
    "host": _memory("host"),
    "device": _memory("device"),
    "detail": LayerSource(
        "Detail in which the step was recorded",
        "largest",
        "count",
        _detail_query(),
        names=("no activations", "models and blocks", "every module", "every operator"),
    ),
}
# These layers are drawn as curves too.
COSTS = ("duration", "waited_s", "between_passes_s", "gc_s", "host", "device")
