"""Optional calls inside training code. They do nothing when no probe is on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probe.worker_hooks.session import Session


def _session() -> "Session | None":
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        return None
    session: Session | None = getattr(sys.modules.get("probe.worker_hooks.session"), "current", None)
    return session if session is not None and session.recorder.is_on else None


def step() -> None:
    """End the current step. After the first call, steps end only here."""
    if session := _session():
        try:
            session.adapter.user_step()
        except Exception as error:
            session.recorder.fail("the ends of steps", error)


def save(name: str, value: Any) -> None:
    """Record and save whole each tensor in `value`, however nested, and later its gradient."""
    save_value(name, value, with_gradient=True)


def save_value(name: str, value: Any, *, with_gradient: bool) -> None:
    if (session := _session()) and session.recorder.is_active:
        try:
            session.adapter.modules.save(str(name), value, with_gradient=with_gradient)
        except Exception as error:
            session.recorder.fail("probe.save", error)


def call(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (session := _session()) and session.recorder.is_active:
        return session.adapter.modules.call_function(name, function, args, kwargs)
    return function(*args, **kwargs)


@contextmanager
def pause() -> Iterator[None]:
    """Read no tensors inside this block. Steps and collectives are still counted."""
    session = _session()
    if session:
        session.recorder.pause(+1)
    try:
        yield
    finally:
        if session:
            session.recorder.pause(-1)
