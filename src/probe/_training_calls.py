"""Optional calls inside training code. They do nothing when no probe is on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probe.worker_hooks.session import Session


def _session() -> "Session | None":
    """The session that is recording, unless torch.compile is tracing the caller. It imports nothing."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        return None
    session: Session | None = getattr(sys.modules.get("probe.worker_hooks.session"), "current", None)
    if session is None or not session.recorder.policy.is_on or session.recorder.context.is_isolated:
        return None
    return session


def step() -> None:
    """End the current step. After the first call, steps end only here."""
    session = _session()
    if session is None:
        return
    try:
        session.adapter.user_step()
    except Exception as error:
        session.recorder.diagnostics.fail("the ends of steps", error)


def log(**scalars: Any) -> None:
    """Record numbers of your own in the table `scalars`, as in `probe.log(loss=loss, lr=3e-4)`.

    A value is a number or a tensor with one element. Pass the tensor itself: this never waits for a device, as
    `.item()` would. It belongs to the open step, which after `optimizer.step()` is the next one. Every step and rank
    logs, whatever the options or a pause say.
    """
    session = _session()
    if session is not None:
        session.adapter.log(scalars)


def log_probs(*, trainer: Any, rollout: Any, mask: Any = None) -> None:
    """Record how far a trainer's log-probabilities of sampled tokens are from those that the rollout engine gave.

    The three are tensors or arrays of one shape, with the tokens along the last dim. Tokens count where `mask` is not
    0. Call it before the first update on those tokens. It never waits for a device.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        return
    caller = sys._getframe(1)
    source = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    # Under `PROBE_OUTPUT`, the process may only coordinate the others.
    inference = getattr(sys.modules.get("probe._automatic.scopes"), "inference", None)
    if session := _session():
        session.adapter.log_probs(trainer, rollout, mask, source)
    elif inference is not None and (watch := inference.start()):
        watch.log_probs(trainer, rollout, mask, source)


def save(name: str, value: Any) -> None:
    """Record and save whole each tensor in `value`, however nested, and later its gradient."""
    save_value(name, value, with_gradient=True)


def save_value(name: str, value: Any, *, with_gradient: bool) -> None:
    """As `save`, with a choice about the gradient."""
    session = _session()
    if session is None or not session.recorder.policy.is_active:
        return
    try:
        session.adapter.modules.save(str(name), value, with_gradient=with_gradient)
    except Exception as error:
        session.recorder.diagnostics.fail("probe.save", error)


def call(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function of the user's, and record it as the operator `name`."""
    session = _session()
    if session is None or not session.recorder.policy.is_active:
        return function(*args, **kwargs)
    return session.adapter.modules.call_function(name, function, args, kwargs)


@contextmanager
def pause() -> Iterator[None]:
    """Read no tensors inside this block. Steps and collectives are still counted."""
    session = _session()
    if session is not None:
        session.recorder.pause()
    try:
        yield
    finally:
        if session is not None:
            session.recorder.resume()
