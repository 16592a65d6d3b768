"""Puts a step's entries in the order in which things happened. A dump lists a module only once it has returned."""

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
    def __init__(
        self,
        rows: Rows,
        listed: list[Entry],
        parents: Mapping[str, Any],
        stacks: Mapping[str, Sequence[str]],
        world_size: int | None,
    ) -> None:
        """Without `world_size`, only some calls were dumped, so collectives can't be matched."""
        self._rows, self._stacks = rows, stacks
        self._entries = {each.key: each for each in listed}
        self._parents = _inferred_parents(listed) | {key: _parent(each) for key, each in parents.items()}
        self._collectives = collectives.Collectives(rows, world_size) if world_size else None
        self.model = model_name(listed)
        self._calls: dict[str, Call] = {}
        self._entered: set[str] = set()
        self._parameters: set[str] = set()
        self._turns: Counter[str] = Counter()
        self._is_in_backward = False

    def add_all(self) -> None:
        # Older versions list a module's gradients right after its forward.
        late = [each for each in self._entries.values() if each.key.endswith(".parameters_grad")]
        for entry in [*(each for each in self._entries.values() if not each.key.endswith(".parameters_grad")), *late]:
            try:
                self._add(entry)
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
                self._rows.damage.append(f"the entry {entry.key[:200]} makes no sense ({type(error).__name__})")

    def full_name(self, path: str) -> str:
        return f"{self.model}.{path}" if path else self.model

    def _add(self, entry: Entry) -> None:
        rows, content = self._rows, entry.content
        if entry.kind == "saved":
            call = rows.call(
                Call(None, "user", "saved", entry.name, None), arguments=json.dumps(entries.plain(content))
            )
            self._record(call, "value", content)
        elif entry.part == "parameters_grad":
            # A module's backward is listed after its parameters' gradients, though what it was given came first.
            if backward := self._entries.get(entry.key.replace(".parameters_grad", ".backward")):
                self._enter(backward, 0)
            for key, gradients in content.items():
                for _, tensor in entries.tensors(gradients):
                    rows.record(self._of_parameter(entry, key, None, "backward"), "local_grad", "", tensor)
        elif self._collectives and collectives.is_known(entry):
            parent = self._enter_parent(entry, 0)
            call = Call(None, self._phase(entry, parent), "collective", entry.name, parent and parent.name)
            self._collectives.add(entry, call, parent, rows.stack(self._stacks.get(entry.key, ())))
        elif (entered := self._enter(entry, 0)) is not None and not self._is_wrapper(entry):
            outputs = content.get("output")
            if entry.kind == "module" and entry.part == "backward":
                self._record(entered._replace(phase="backward"), "grad_input", outputs)
            else:
                self._record(entered, "output", _single(outputs))

    def _enter(self, entry: Entry, depth: int) -> Call | None:
        """Its call and what goes into it, and before that, those of the modules around it."""
        is_gradient = entry.kind == "module" and entry.part == "backward"
        key = entry.forward_key if is_gradient else entry.key
        if entry.key not in self._entered and depth < MAX_NESTING:
            self._entered.add(entry.key)
            if entry.part == "backward":
                self._begin_backward(entry)
            parent = self._enter_parent(entry, depth)
            if parent and self._is_wrapper(entry):
                self._calls[key] = parent
                return parent
            call = self._calls[key] = self._calls.get(key) or self._begin(entry, parent)
            if is_gradient:
                self._record(call._replace(phase="backward"), "grad_output", _single(entry.content.get("input")))
            else:
                self._record(call, "input", entry.content.get("input_args") or entry.content.get("input"))
                self._record(call, "input", entry.content.get("input_kwargs"))
            for name, tensor in entries.tensors(entry.content.get("parameters")):
                own = self._of_parameter(entry, name, call.seq, "forward")
                if own.name not in self._parameters:
                    self._parameters.add(own.name)
                    self._rows.record(own, "parameter", "", tensor)
        return self._calls.get(key)

    def _enter_parent(self, entry: Entry, depth: int) -> Call | None:
        key = self._parents.get(entry.key) or ""
        # With a filter, a module may be missing from the dump and still be named here.
        parent = self._entries.get(key) or entries.parse(key, {})
        return self._enter(parent, depth + 1) if parent and parent.kind == "module" else None

    def _is_wrapper(self, entry: Entry) -> bool:
        """Whether it is the same module as the one around it."""
        parent = self._entries.get(self._parents.get(entry.key) or "") if entry.kind == "module" else None
        return parent is not None and parent.name == entry.name

    def _begin(self, entry: Entry, parent: Call | None) -> Call:
        rows, content, forward = self._rows, entry.content, self._calls.get(entry.forward_key)
        arguments = {"args": entries.plain(content.get("input_args") or []), "entry": entry.key}
        arguments |= {"kwargs": entries.plain(content["input_kwargs"])} if content.get("input_kwargs") else {}
        phase, stack = self._phase(entry, parent), rows.stack(self._stacks.get(entry.forward_key, ()))
        if entry.kind == "module":
            name = module = self.full_name(entry.name)
            rows.module(name, entry.type, list(content.get("parameters") or ()))
            self._turns[name] += parent is None
            microbatch = parent.microbatch if parent else self._turns[name] - 1
            call = Call(None, "forward" if phase == "backward" else phase, "module", name, module, microbatch)
        else:
            inside = forward if entry.part == "backward" and forward else parent
            call = Call(None, phase, "op", entry.name, inside and inside.module, inside.microbatch if inside else 0)
        columns = {"stack": stack, "forward_call": forward and forward.seq, "arguments": json.dumps(arguments)}
        return rows.call(call, parent if entry.part == "forward" else None, **columns)

    def _phase(self, entry: Entry, parent: Call | None) -> str:
        if entry.part == "backward":
            return "backward"
        if entry.content.get("is_recompute") or (parent and parent.phase == "recompute"):
            return "recompute"
        self._is_in_backward &= entry.kind == "collective"
        return "backward" if self._is_in_backward else "forward"

    def _begin_backward(self, entry: Entry) -> None:
        """A backward pass that begins at a scalar shows the loss."""
        if not self._is_in_backward:
            self._is_in_backward = True
            call = self._rows.call(Call(None, "backward", "backward", "backward", None))
            forward = self._entries.get(entry.forward_key)
            for _, tensor in entries.tensors(forward.content.get("output") if forward else None):
                if tensor["shape"] in ([], [1]) and "float" in tensor["dtype"].lower():
                    self._rows.record(call, "loss", "0", tensor)
                    break

    def _of_parameter(self, entry: Entry, key: str, call: int | None, phase: str) -> Call:
        module = self.full_name(entry.name)
        return Call(call, phase, "parameter", f"{module}.{key}", module)

    def _record(self, call: Call, role: str, value: Any) -> None:
        for slot, tensor in entries.tensors(value):
            self._rows.record(call, role, slot, tensor)


def model_name(listed: list[Entry]) -> str:
    """The outermost module is dumped only if something wraps it. The innermost of its wrappers returns first."""
    return next((each.type for each in listed if each.kind == "module" and not each.name and each.type), UNNAMED_MODEL)


def _single(value: Any) -> Any:
    return value[0] if type(value) is list and len(value) == 1 else value


def _parent(given: Any) -> str | None:
    """Under Megatron it comes with the number of the microbatch."""
    given = given[0] if type(given) is list and given else given
    return given if isinstance(given, str) else None


def _inferred_parents(listed: list[Entry]) -> dict[str, str | None]:
    """For when `construct.json` is not there: a module is inside the next to return whose path begins its own."""
    parents: dict[str, str | None] = {}
    waiting: list[Entry] = []
    for entry in (each for each in listed if each.kind == "module" and each.part == "forward"):
        prefix = f"{entry.name}." if entry.name else ""
        while waiting and waiting[-1].name.startswith(prefix) and (waiting[-1].name or waiting[-1].type != entry.type):
            parents[waiting.pop().key] = entry.key
        waiting.append(entry)
    return parents
