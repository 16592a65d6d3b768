"""Turns a step's entries into calls and records, in the order in which things happened.

That is not the dump's order, which lists a module only once it has returned.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from probe.interop.msprobe import collectives, entries
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.rows import Call, Rows

MAX_NESTING = 200
UNNAMED_MODEL = "Model"


class Calls:
    """Adds the entries of one rank's step to its `Rows`."""

    def __init__(
        self,
        rows: Rows,
        listed: list[Entry],
        parents: Mapping[str, Any],
        stacks: Mapping[str, Sequence[str]],
        world_size: int | None,
    ) -> None:
        """Without `world_size`, only some calls were dumped, so collectives can't be matched."""
        self._rows = rows
        self._stacks = stacks
        self._entries = {entry.key: entry for entry in listed}
        self._parent_keys = _infer_parent_keys(listed)
        for key, parent in parents.items():
            self._parent_keys[key] = _parent_key(parent)
        self._collectives = collectives.Collectives(rows, world_size) if world_size else None
        self._model = model_name(listed)
        # By the key of its entry. A module's backward entry shares the call of its forward.
        self._calls: dict[str, Call] = {}
        self._entered: set[str] = set()
        self._recorded_parameters: set[str] = set()
        # How often each module has been called from outside any other, which gives the microbatch.
        self._num_outermost_calls: Counter[str] = Counter()
        self._is_in_backward = False

    def add_all(self) -> None:
        """An entry that can't be understood is noted as damage, and the rest is still added."""
        # Older versions list a module's gradients right after its forward, so those go last.
        for entry in sorted(self._entries.values(), key=lambda entry: entry.key.endswith(".parameters_grad")):
            try:
                self._add(entry)
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
                self._rows.damage.append(f"the entry {entry.key[:200]} makes no sense ({type(error).__name__})")

    def _full_name(self, path: str) -> str:
        return full_name(self._model, path)

    def _add(self, entry: Entry) -> None:
        if entry.kind == "saved":
            arguments = json.dumps(entries.plain(entry.content))
            call = self._rows.call(Call(None, "user", "saved", entry.name, None), arguments=arguments)
            self._record(call, "value", entry.content)
        elif entry.part == "parameters_grad":
            self._add_parameter_gradients(entry)
        elif self._collectives and collectives.is_known(entry):
            parent = self._enter_parent(entry, 0)
            call = Call(None, self._phase(entry, parent), "collective", entry.name, parent and parent.name)
            stack = self._rows.stack(self._stacks.get(entry.key, ()))
            self._collectives.add(entry, call, parent, stack)
        else:
            self._add_module_or_operator(entry)

    def _add_parameter_gradients(self, entry: Entry) -> None:
        # A module's backward is listed after its parameters' gradients, though what it was given came first.
        if backward := self._entries.get(entry.key.replace(".parameters_grad", ".backward")):
            self._enter(backward, 0)
        for name, gradients in entry.content.items():
            for _, tensor in entries.tensors(gradients):
                self._rows.record(self._parameter(entry, name, None, "backward"), "local_grad", "", tensor)

    def _add_module_or_operator(self, entry: Entry) -> None:
        call = self._enter(entry, 0)
        if call is None or self._is_wrapper(entry):
            return
        outputs = entry.content.get("output")
        if _is_module_backward(entry):
            self._record(call._replace(phase="backward"), "grad_input", outputs)
        else:
            self._record(call, "output", _unwrap_single(outputs))

    def _enter(self, entry: Entry, depth: int) -> Call | None:
        """Add the entry's call and its inputs, once, and before that, those of the modules around it."""
        key = entry.forward_key if _is_module_backward(entry) else entry.key
        if entry.key in self._entered or depth >= MAX_NESTING:
            return self._calls.get(key)
        self._entered.add(entry.key)
        if entry.part == "backward":
            self._begin_backward(entry)
        parent = self._enter_parent(entry, depth)
        if parent and self._is_wrapper(entry):
            self._calls[key] = parent
            return parent
        if key not in self._calls:
            self._calls[key] = self._begin_call(entry, parent)
        self._record_inputs(entry, self._calls[key])
        return self._calls[key]

    def _record_inputs(self, entry: Entry, call: Call) -> None:
        content = entry.content
        if _is_module_backward(entry):
            self._record(call._replace(phase="backward"), "grad_output", _unwrap_single(content.get("input")))
        else:
            self._record(call, "input", content.get("input_args") or content.get("input"))
            self._record(call, "input", content.get("input_kwargs"))
        for name, tensor in entries.tensors(content.get("parameters")):
            parameter = self._parameter(entry, name, call.seq, "forward")
            if parameter.name not in self._recorded_parameters:
                self._recorded_parameters.add(parameter.name)
                self._rows.record(parameter, "parameter", "", tensor)

    def _enter_parent(self, entry: Entry, depth: int) -> Call | None:
        key = self._parent_keys.get(entry.key) or ""
        # With a filter, a module may be missing from the dump and still be named here.
        parent = self._entries.get(key) or entries.parse(key, {})
        if parent is None or parent.kind != "module":
            return None
        return self._enter(parent, depth + 1)

    def _is_wrapper(self, entry: Entry) -> bool:
        """Whether it is the same module as the one around it."""
        if entry.kind != "module":
            return False
        parent = self._entries.get(self._parent_keys.get(entry.key) or "")
        return parent is not None and parent.name == entry.name

    def _begin_call(self, entry: Entry, parent: Call | None) -> Call:
        content = entry.content
        forward = self._calls.get(entry.forward_key)
        arguments = {"args": entries.plain(content.get("input_args") or []), "entry": entry.key}
        if content.get("input_kwargs"):
            arguments["kwargs"] = entries.plain(content["input_kwargs"])
        phase = self._phase(entry, parent)
        stack = self._rows.stack(self._stacks.get(entry.forward_key, ()))
        if entry.kind == "module":
            call = self._module_call(entry, phase, parent)
        elif entry.part == "backward":
            call = _operator_call(entry, phase, forward or parent)
        else:
            call = _operator_call(entry, phase, parent)
        if entry.part != "forward":
            parent = None
        forward_call = forward and forward.seq
        return self._rows.call(call, parent, stack=stack, forward_call=forward_call, arguments=json.dumps(arguments))

    def _module_call(self, entry: Entry, phase: str, parent: Call | None) -> Call:
        name = self._full_name(entry.name)
        self._rows.module(name, entry.type, list(entry.content.get("parameters") or ()))
        if parent:
            microbatch = parent.microbatch
        else:
            microbatch = self._num_outermost_calls[name]
            self._num_outermost_calls[name] += 1
        if phase == "backward":
            phase = "forward"  # a module's gradients are recorded under its forward call
        return Call(None, phase, "module", name, name, microbatch)

    def _phase(self, entry: Entry, parent: Call | None) -> str:
        if entry.part == "backward":
            return "backward"
        if entry.content.get("is_recompute") or (parent and parent.phase == "recompute"):
            return "recompute"
        if self._is_in_backward and entry.kind == "collective":
            return "backward"
        self._is_in_backward = False
        return "forward"

    def _begin_backward(self, entry: Entry) -> None:
        """Add a backward pass unless one is under way. If it begins at a scalar, that is the loss."""
        if self._is_in_backward:
            return
        self._is_in_backward = True
        call = self._rows.call(Call(None, "backward", "backward", "backward", None))
        forward = self._entries.get(entry.forward_key)
        if forward is None:
            return
        for _, tensor in entries.tensors(forward.content.get("output")):
            if tensor["shape"] in ([], [1]) and "float" in tensor["dtype"].lower():
                self._rows.record(call, "loss", "0", tensor)
                return

    def _parameter(self, entry: Entry, name: str, call: int | None, phase: str) -> Call:
        module = self._full_name(entry.name)
        return Call(call, phase, "parameter", f"{module}.{name}", module)

    def _record(self, call: Call, role: str, value: Any) -> None:
        for slot, tensor in entries.tensors(value):
            self._rows.record(call, role, slot, tensor)


def model_name(listed: list[Entry]) -> str:
    """The model's class, if the dump tells it.

    The outermost module is dumped only if something wraps it. It then returns before its wrappers do.
    """
    for entry in listed:
        if entry.kind == "module" and not entry.name and entry.type:
            return entry.type
    return UNNAMED_MODEL


def full_name(model: str, path: str) -> str:
    """probe's name for the module or parameter at `path` in a model."""
    return f"{model}.{path}" if path else model


def _is_module_backward(entry: Entry) -> bool:
    return entry.kind == "module" and entry.part == "backward"


def _operator_call(entry: Entry, phase: str, context: Call | None) -> Call:
    """It takes its module and its microbatch from `context`."""
    if context is None:
        return Call(None, phase, "op", entry.name, None)
    return Call(None, phase, "op", entry.name, context.module, context.microbatch)


def _unwrap_single(value: Any) -> Any:
    if type(value) is list and len(value) == 1:
        return value[0]
    return value


def _parent_key(value: Any) -> str | None:
    """From a value of `construct.json`. Under Megatron, the key comes with the number of the microbatch."""
    if type(value) is list and value:
        value = value[0]
    if isinstance(value, str):
        return value
    return None


def _infer_parent_keys(listed: list[Entry]) -> dict[str, str | None]:
    """For when `construct.json` is not there: a module is inside the next to return whose path begins its own."""
    parent_keys: dict[str, str | None] = {}
    waiting: list[Entry] = []
    for entry in listed:
        if entry.kind == "module" and entry.part == "forward":
            while waiting and _is_inside(waiting[-1], entry):
                parent_keys[waiting.pop().key] = entry.key
            waiting.append(entry)
    return parent_keys


def _is_inside(inner: Entry, outer: Entry) -> bool:
    if outer.name:
        return inner.name.startswith(f"{outer.name}.")
    # The model and its wrappers all have an empty path. With the same class too, it is the next call of the model.
    return bool(inner.name) or inner.type != outer.type
