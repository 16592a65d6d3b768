"""Optional calls inside training code. They do nothing when no probe is on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .worker_hooks.session import Session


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
    if (session := _session()) and session.recorder.is_active:
        try:
            session.adapter.user_save(str(name), value)
        except Exception as error:
            session.recorder.fail("probe.save", error)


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
