"""`probe replay`: are the inputs, the precision or the device to blame for an overflow? Does a suspect fail again?"""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow.dataset as ds
from numpy.typing import NDArray

from probe._run import Run
from probe.analysis.finding import Finding
from probe.checks.nonfinite.zoom import first_overflow
from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRank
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
    "compiler": "the compiler is to blame: the job ran the step again, and it was finite only in eager mode",
    "operator": "the operator is to blame: it fails here too",
    "passed": "it passes here: suspect the device that it ran on, or a rare race",
}
_BLAME_BY_CAUSE = {
    "data or code": "inputs",
    "precision": "precision",
    "compiler": "compiler",
    "hardware": "not reproduced",
}
_CHECKS = {"repeat": "repeated", "oracle": "against float64", "gradient": "its backward against a finite difference"}


@dataclass
class Replay:
    """The result of running one operator again. `blame` is one word, such as "inputs" or "precision"."""

    where: str
    blame: str
    # What each attempt gave, by its description.
    outcomes: dict[str, str]

    def __str__(self) -> str:
        lines = (f"  {attempt}: {outcome}" for attempt, outcome in self.outcomes.items())
        return "\n".join([f"replay of {self.where}", *lines, _VERDICTS[self.blame]])


def replay(run: Run) -> Replay:
    """Run the self-check's first suspect again, or else the operator of the first overflow."""
    for finding in run.findings:
        if finding.kind == "self_check" and "call" in finding.evidence:
            return _replay_suspect(run, finding)
    overflow = first_overflow(run.findings)
    overflow = overflow or next((finding for finding in run.findings if "replay" in finding.evidence), None)
    if overflow is None:
        raise ProbeError(f"{run.path} has no overflow to replay, and no suspect of a self-check.")
    return _replay_overflow(run, overflow)


def _replay_overflow(run: Run, overflow: Finding) -> Replay:
    origin = overflow.evidence["birth"]
    is_made_by_call = overflow.evidence["born_in"] == "call"
    if overflow.evidence.get("zoom") == "reproduced":
        run = run._zoomed or run
    elif in_place := overflow.evidence.get("replay"):
        if in_place["call"] is None and in_place["cause"] is not None:
            return Replay(overflow.where, _BLAME_BY_CAUSE[in_place["cause"]], {"in the job": in_place["cause"]})
        origin = in_place
        is_made_by_call = True
    rank = run._rank(origin["rank"], overflow.evidence.get("world"))
    call = None if origin["call"] is None else _find_call(run, rank, origin["call"])
    if call is None or call["kind"] not in ("op", "replay") or not is_made_by_call:
        raise ProbeError(f"the overflow in {overflow.where} is not placed in one operator. {_HOW}")
    is_input = (ds.field("call") == origin["call"]) & (ds.field("role") != "output")
    saved = saved_tensors(run._stored, rank, is_input)
    if not saved:
        raise ProbeError(f"the inputs of {overflow.where} were not saved. {_HOW}")

    device = saved[0].record["device"]
    attempts = _Attempts(call, {tensor.record["slot"]: tensor.load() for tensor in saved}, origin["dtype"])
    blame = _assign_blame(attempts, device)
    recorded = {f"recorded on {device}": _describe_counts(origin["num_nan"], origin["num_inf"])}
    return Replay(overflow.where, blame, recorded | attempts.outcomes)


class _Attempts:
    """Runs one recorded operator on its saved inputs, and notes what each attempt gives."""

    def __init__(self, call: dict[str, Any], inputs: dict[str, NDArray[Any]], dtype: str) -> None:
        self.outcomes: dict[str, str] = {}
        self._call = call
        self._inputs = inputs
        self._dtype = dtype

    def is_finite(self, device: str, *, in_float64: bool = False) -> bool:
        arguments = json.loads(self._call["arguments"])
        outputs: list[Statistics] = _adapter().run_operator(
            self._call["name"], arguments, self._inputs, device, in_float64=in_float64
        )
        num_nan = sum(output.num_nan for output in outputs)
        num_inf = sum(output.num_pos_inf + output.num_neg_inf for output in outputs)
        dtype = "float64" if in_float64 else self._dtype
        label = f"{dtype} on {device}"
        if num_nan or num_inf:
            self.outcomes[label] = _describe_counts(num_nan, num_inf)
            return False
        largest = max((max(abs(output.min), abs(output.max)) for output in outputs), default=0.0)
        self.outcomes[label] = f"finite, up to {largest:.6g}"
        return True


def _assign_blame(attempts: _Attempts, device: str) -> str:
    """Tries the recorded device if this host has one, then the CPU, then the CPU in float64."""
    is_cleared_on_device = device == "cpu"
    if device != "cpu" and _adapter().has_device(device):
        is_cleared_on_device = attempts.is_finite(device)
    is_finite_on_cpu = attempts.is_finite("cpu")
    is_finite_in_float64 = attempts.is_finite("cpu", in_float64=True)
    if is_finite_on_cpu and is_cleared_on_device:
        return "not reproduced"
    if is_finite_on_cpu:
        return "device"
    if is_finite_in_float64:
        return "precision"
    return "inputs"


def _replay_suspect(run: Run, suspect: Finding) -> Replay:
    rank = run._rank(suspect.evidence["rank"], suspect.evidence.get("world"))
    seq = suspect.evidence["call"]
    call = _find_call(run, rank, seq)
    is_input = (ds.field("call") == seq) & (ds.field("role") == "suspect_input")
    saved = saved_tensors(run._stored, rank, is_input)
    if call is None or not saved:
        raise ProbeError(f"the inputs of {suspect.where} were not saved. Run again with only it in include.")

    device = suspect.evidence["device"]
    if not _adapter().has_device(device):
        device = "cpu"
    inputs = {tensor.record["slot"]: tensor.load() for tensor in saved}
    results = _adapter().check_again(call["name"], json.loads(call["arguments"]), inputs, device)

    blame = "passed"
    outcomes = {}
    for check, result in results.items():
        if result is None:
            outcome = "passed"
        elif isinstance(result, str):  # why the check could not be made
            outcome = result
        else:
            blame = "operator"
            outcome = f"off by {result.error:.2g} of its size, with {result.allowed:.2g} allowed"
        outcomes[f"{_CHECKS[check]}, on {device}"] = outcome
    return Replay(suspect.where, blame, outcomes)


def _adapter() -> Any:
    return framework.load("torch", "replay.operator_replay")


def _find_call(run: Run, rank: StoredRank, seq: int) -> dict[str, Any] | None:
    calls = dataset(run._stored, "calls", [rank]).to_table(filter=ds.field("seq") == seq)
    return next(iter(calls.to_pylist()), None)


def _describe_counts(num_nan: int, num_inf: int) -> str:
    counts = {"NaN": num_nan, "Inf": num_inf}
    return " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
