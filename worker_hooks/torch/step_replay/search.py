"""Decides which passes of a bad step are run again, and what the results say about the cause."""

from collections.abc import Callable
from typing import NamedTuple

from probe.storage.events import ReplayPart
from probe.utils import formatting
from probe.utils.logs import get_logger
from probe.worker_hooks.capture.triggers import Trigger, is_broken_output
from probe.worker_hooks.signal_handlers import is_interruption
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.step_replay import compiled_bounds
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError, KeptArguments
from probe.worker_hooks.torch.step_replay.kept_passes import KeptPass
from probe.worker_hooks.torch.step_replay.loss_graph import LossNode
from probe.worker_hooks.torch.step_replay.loss_origin import LossOrigins
from probe.worker_hooks.torch.step_replay.model_replay import ModelReplay
from probe.worker_hooks.torch.step_replay.origins import Inspector, Origin
from probe.worker_hooks.torch.step_replay.peers import NeedsPeersError

logger = get_logger(__name__)

# Of the passes whose own records show nothing.
MAX_UNSUSPECTED_PASSES = 16


class Result(NamedTuple):
    """An origin, and the pass that it belongs to."""

    origin: Origin
    kept: KeptPass | None


class Search:
    """Serves one trigger. `join_peers` is called if the model turns out to communicate."""

    def __init__(
        self,
        trigger: Trigger,
        passes: list[KeptPass],
        inspector: Inspector,
        prepare: Callable[[KeptPass], ModelReplay],
        join_peers: Callable[[], None],
    ) -> None:
        self._trigger = trigger
        self._passes = passes
        self._inspector = inspector
        self._prepare = prepare
        self._join_peers = join_peers
        broken_calls = {record.call for record in trigger.records if is_broken_output(record)}
        self._broken = [kept for kept in passes if kept.call.seq in broken_calls]

    def run(self, loss_graphs: list[list[LossNode]]) -> Result:
        trigger = self._trigger
        # A broken output may be harmless, if the loss leaves it out and its own gradient is finite.
        calls = {kept.call.seq for kept in self._broken}
        has_come_back = any(record.role == "grad_output" and record.call in calls for record in trigger.records)
        if self._broken and (trigger.has_bad_loss or has_come_back or not trigger.has_bad_gradients):
            return self._in_models(self._broken, "forward")
        in_loss = self._in_loss(loss_graphs)
        if in_loss is None and not trigger.has_bad_loss:
            return self._in_models(self._suspects([kept for kept in self._passes if kept.has_backward]), "backward")
        if in_loss is not None and in_loss.origin.cause is not None and not self._broken:
            return in_loss
        if in_loss is not None and in_loss.origin.part == "loss backward" and (spoilt := self._spoilt_inside()):
            # A loss in chunks hands on the gradients of earlier backward passes, through a custom function.
            in_model = self._in_models(spoilt, "backward")
            return in_model if in_model.origin.outcome == "operator" else in_loss
        # An output that was too large to be read may have brought the value into the loss code.
        in_model = self._in_models(self._broken or self._suspects(self._passes), "forward")
        calls = {kept.call.seq for kept in self._passes}
        has_bad_output = any(record.role == "output" and record.call in calls for record in trigger.records)
        if has_bad_output or in_model.origin.outcome not in ("finite", "failed") or in_model.origin.cause == "compiler":
            return in_model
        reason = "loss code can't be called again, and what its autograd nodes hold does not show the operator"
        return in_loss or Result(Origin("failed", "loss", reason=reason), in_model.kept)

    def _spoilt_inside(self) -> list[KeptPass]:
        """The passes that were given finite gradients, and have made others that are not."""
        gradients = [record for record in self._trigger.records if record.role in ("grad_output", "grad_input")]
        given_bad = {record.call for record in gradients if record.role == "grad_output"}
        candidates = [kept for kept in self._passes if kept.has_backward and kept.call.seq not in given_bad]
        return [kept for kept in candidates if any(record.call in kept.seqs for record in gradients)]

    def _suspects(self, passes: list[KeptPass]) -> list[KeptPass]:
        calls = {record.call for record in self._trigger.records}
        suspected = [kept for kept in passes if any(call in kept.seqs for call in calls)]
        return suspected + [kept for kept in passes if kept not in suspected][:MAX_UNSUSPECTED_PASSES]

    def _in_loss(self, graphs: list[list[LossNode]]) -> Result | None:
        for nodes in filter(None, graphs):
            earlier = [kept for kept in self._passes if kept.nodes and kept.nodes.stop <= nodes[-1].number]
            kept = earlier[-1] if earlier else None
            batch_size = kept.arguments.batch_size if kept and isinstance(kept.arguments, KeptArguments) else None
            with compat.unobserved():
                origins = LossOrigins(self._inspector, nodes, batch_size)
                origin = origins.find(has_bad_loss=self._trigger.has_bad_loss)
            if origin is not None:
                return Result(origin, kept)
        return None

    def _in_models(self, passes: list[KeptPass], part: ReplayPart) -> Result:
        if not passes:
            reason = "this step has called no model outside compiled code, CUDA graphs and torch.func"
            return Result(Origin("failed", part, reason=reason), None)
        try:
            return self._alone(passes, part)
        except NeedsPeersError:
            self._join_peers()
        return self._with_peers(part)

    def _alone(self, passes: list[KeptPass], part: ReplayPart) -> Result:
        results = []
        for kept in passes:
            results.append(self._attempt(kept, part, self._explain))
            if results[-1].origin.is_made_here or results[-1].origin.cause == "compiler":
                return results[-1]
        result = _most_telling(results)
        is_partial = part == "backward" and len(passes) < sum(kept.has_backward for kept in self._passes)
        if result.origin.cause == "hardware" and is_partial:
            return Result(Origin("finite", part, reason="not all microbatches were replayed"), result.kept)
        return result

    def _with_peers(self, part: ReplayPart) -> Result:
        """All ranks make the same runs in the same order, whichever of them each one needs."""
        results = []
        runs: list[tuple[KeptPass, ReplayPart]] = [(kept, "forward") for kept in self._passes]
        runs += [(kept, "backward") for kept in self._passes if kept.has_backward]
        for kept, run_part in runs:
            result = self._attempt(kept, run_part, self._explain_with_peers)
            has_failed = result.origin.outcome == "failed"
            if run_part == part and result.origin.is_made_here:
                return result
            # After its own runs, a rank only serves the others.
            if run_part == part or (has_failed and part == "backward"):
                results.append(result)
            if has_failed:
                break
        return _most_telling(results)

    def _attempt(
        self, kept: KeptPass, part: ReplayPart, explain: Callable[[ModelReplay, ReplayPart], Origin]
    ) -> Result:
        try:
            return Result(explain(self._prepare(kept), part), kept)
        except NeedsPeersError:
            raise
        except Exception as error:
            return Result(Origin("failed", part, reason=reason_for(error)), kept)

    def _explain(self, replay: ModelReplay, part: ReplayPart) -> Origin:
        origin = replay.find_origin(with_backward=part == "backward")
        if origin is None:
            origin = _without_origin(replay, part, may_run_compiled=True)
            if part == "forward":
                self._add_bounds(origin, replay)
            return origin
        self._add_cause(origin)
        if origin.cause == "data or code" and part == "forward":
            try:
                if replay.is_finite_in_float32():
                    origin.cause = "precision"
            except Exception as error:
                origin.reason = f"though float32 was tried only on this operator, for {reason_for(error)}"
        return origin

    def _explain_with_peers(self, replay: ModelReplay, part: ReplayPart) -> Origin:
        origin = replay.find_origin(with_backward=part == "backward")
        if origin is None:
            return _without_origin(replay, part, may_run_compiled=False)
        self._add_cause(origin)
        return origin

    def _add_bounds(self, origin: Origin, replay: ModelReplay) -> None:
        """The cause stands without them."""
        try:
            compiled_bounds.add_bounds(origin, replay, self._inspector)
        except Exception as error:
            reason = reason_for(error)
            logger.debug(f"the layers of the compiled model were not looked at, for {reason}")

    def _add_cause(self, origin: Origin) -> None:
        if origin.is_made_here:
            is_precision = origin.call is not None and self._inspector.is_finite_in_float32(origin.call)
            origin.cause = "precision" if is_precision else "data or code"


def reason_for(error: Exception) -> str:
    """Why a replay has ended. An exception of the job's own, such as a signal handler's, is raised again."""
    if is_interruption(error):
        raise error
    if isinstance(error, CannotReplayError):
        return str(error)
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
        return "it ran out of memory"
    return f"it raised {formatting.error_summary(error)}"


def _without_origin(replay: ModelReplay, part: ReplayPart, *, may_run_compiled: bool) -> Origin:
    """The eager pass was finite."""
    if compat.num_compiled_graphs():
        if not may_run_compiled:
            return Origin("finite", part, reason="the compiled code communicates, and was not run again")
        try:
            if not replay.is_finite_when_compiled(with_backward=part == "backward"):
                doubt = (
                    "unless it depends on random numbers, which compiled code may draw otherwise"
                    if replay.draws_random_numbers
                    else None
                )
                return Origin("finite", part, "compiler", doubt)
        except Exception as error:
            return Origin("finite", part, reason=f"the compiled code was not run again, for {reason_for(error)}")
    if replay.doubt:
        return Origin("finite", part, reason=replay.doubt)
    return Origin("finite", part, "hardware")


def _most_telling(results: list[Result]) -> Result:
    """The hardware is blamed only if every pass was run, and was finite."""

    def order(result: Result) -> tuple[bool, bool, bool]:
        origin = result.origin
        return origin.outcome in ("finite", "failed"), origin.outcome == "finite", origin.cause == "hardware"

    return min(results, key=order)
