"""`probe replay`: are the inputs, the precision or the device to blame for an overflow? Does a suspect fail again?"""

import json
from dataclasses import dataclass

import pyarrow.dataset as ds

from probe._run import Run
from probe.analysis.finding import Finding
from probe.checks.nonfinite.zoom import first_overflow
from probe.storage.reader.datasets import dataset
from probe.storage.reader.tensor_index import saved_tensors
from probe.utils.errors import ProbeError
from probe.worker_hooks import framework
from probe.worker_hooks.kernels.statistics import Statistics

_HOW = 'Run with zoom=True, or with level="op" and task="overflow".'
_VERDICTS = {
    "inputs": "the inputs are to blame: the result is not finite in float64 either",
    "precision": "the precision is to blame: in float64 the result is finite",
    "device": "the device is to blame: the same inputs give a finite result on this CPU",
    "not reproduced": "it did not reproduce on the same kind of device: suspect that hardware, or a race",
    "operator": "the operator is to blame: it fails here too",
    "passed": "it passes here: suspect the device that it ran on, or a rare race",
}
_CHECKS = {"repeat": "repeated", "oracle": "against float64", "gradient": "its backward against a finite difference"}


@dataclass
class Replay:
    where: str
    blame: str
    # What each attempt gave, by its description.
    outcomes: dict[str, str]

    def __str__(self) -> str:
        lines = (f"  {attempt}: {outcome}" for attempt, outcome in self.outcomes.items())
        return "\n".join([f"replay of {self.where}", *lines, _VERDICTS[self.blame]])


def replay(run: Run) -> Replay:
    overflow = first_overflow(run.findings)
    suspect = next((each for each in run.findings if each.kind == "self_check" and "call" in each.evidence), None)
    if suspect is not None:
        return _check_again(run, suspect)
    if overflow is None:
        raise ProbeError(f"{run.path} has no overflow to replay, and no suspect of a self-check.")
    birth = overflow.evidence["birth"]
    source = run._zoomed if overflow.evidence.get("zoom") == "reproduced" and run._zoomed else run
    rank = source._rank(birth["rank"], overflow.evidence.get("world"))
    calls = dataset(source._stored, "calls", [rank]).to_table(filter=ds.field("seq") == birth["call"]).to_pylist()
    if not calls or calls[0]["kind"] != "op" or overflow.evidence["born_in"] != "call":
        raise ProbeError(f"the overflow in {overflow.where} is not placed in one operator. {_HOW}")
    saved = saved_tensors(source._stored, rank, (ds.field("call") == birth["call"]) & (ds.field("role") != "output"))
    if not saved:
        raise ProbeError(f"the inputs of {overflow.where} were not saved. {_HOW}")
    adapter = framework.load("torch", "replay.operator_replay")
    arrays, device = {each.record["slot"]: each.load() for each in saved}, saved[0].record["device"]
    outcomes = {f"recorded on {device}": _outcome(birth["num_nan"], birth["num_inf"])}

    def is_finite(on: str, *, in_float64: bool = False) -> bool:
        results: list[Statistics] = adapter.run_operator(
            calls[0]["name"], json.loads(calls[0]["arguments"]), arrays, on, in_float64=in_float64
        )
        num_nan = sum(each.num_nan for each in results)
        num_inf = sum(each.num_pos_inf + each.num_neg_inf for each in results)
        largest = max((abs(value) for each in results for value in (each.min, each.max)), default=0.0)
        label = f"{'float64' if in_float64 else birth['dtype']} on {on}"
        outcomes[label] = _outcome(num_nan, num_inf) or f"finite, up to {largest:.6g}"
        return not (num_nan or num_inf)

    is_finite_on_device = is_finite(device) if device != "cpu" and adapter.has_device(device) else device == "cpu"
    is_finite_on_cpu, is_finite_wide = is_finite("cpu"), is_finite("cpu", in_float64=True)
    if is_finite_on_cpu:
        blame = "not reproduced" if is_finite_on_device else "device"
    else:
        blame = "precision" if is_finite_wide else "inputs"
    return Replay(overflow.where, blame, outcomes)


def _check_again(run: Run, suspect: Finding) -> Replay:
    rank, seq = run._rank(suspect.evidence["rank"], suspect.evidence.get("world")), suspect.evidence["call"]
    calls = dataset(run._stored, "calls", [rank]).to_table(filter=ds.field("seq") == seq).to_pylist()
    saved = saved_tensors(run._stored, rank, (ds.field("call") == seq) & (ds.field("role") == "suspect_input"))
    if not calls or not saved:
        raise ProbeError(f"the inputs of {suspect.where} were not saved. Run again with only it in include.")
    adapter, device = framework.load("torch", "replay.operator_replay"), suspect.evidence["device"]
    device = device if adapter.has_device(device) else "cpu"
    arrays = {each.record["slot"]: each.load() for each in saved}
    outcomes, has_failed = {}, False
    for check, fault in adapter.check_again(
        calls[0]["name"], json.loads(calls[0]["arguments"]), arrays, device
    ).items():
        is_fault = isinstance(fault, tuple)
        text = (
            f"off by {fault.error:.2g} of its size, with {fault.allowed:.2g} allowed" if is_fault else fault or "passed"
        )
        outcomes[f"{_CHECKS[check]}, on {device}"], has_failed = text, has_failed or is_fault
    return Replay(suspect.where, "operator" if has_failed else "passed", outcomes)


def _outcome(num_nan: int, num_inf: int) -> str:
    return " and ".join(f"{count:,} {kind}" for count, kind in ((num_nan, "NaN"), (num_inf, "Inf")) if count)
