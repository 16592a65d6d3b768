"""Acts on a module once the job has imported it. probe imports no framework or plug-in on its own account."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from probe.worker_hooks.patches import Patches

Callback = Callable[[Any], object]

# wrapt can't take a hook back. So it gets one hook for each name, and callbacks come and go here.
_callbacks: dict[str, dict[object, Callback]] = {}


def when_imported(name: str, callback: Callback, patches: Patches) -> None:
    """`callback` gets the module: now if it is loaded, or else once it is, unless `patches` is undone before."""
    module = sys.modules.get(name)
    if module is not None:
        callback(module)
        return
    is_hooked = name in _callbacks
    callbacks = _callbacks.setdefault(name, {})
    key = object()
    callbacks[key] = callback
    patches.on_undo(lambda: callbacks.pop(key, None))
    if not is_hooked:
        wrapt.register_post_import_hook(functools.partial(_notify, name), name)


def _notify(name: str, module: Any) -> None:
    # A module may have put another one in its place.
    module = sys.modules.get(name, module)
    for callback in list(_callbacks.pop(name).values()):
        callback(module)
