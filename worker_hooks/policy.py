"""Decides what is read: in which steps, on which ranks, how deep, and of which modules and operators."""

from collections.abc import Mapping
from typing import Any, Literal

from probe.storage.signals import SIGNALS, Signal
from probe.utils.globs import Patterns, matches
from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.declared_shards import DeclaredShards
from probe.worker_hooks.config import Capture, operator_call

Level = Literal["step", "auto", "module", "op"]
_LEVELS: tuple[Level, ...] = ("step", "auto", "module", "op")
_TOO_DEEP_FOR: dict[Level, tuple[Signal, ...]] = {
    "step": ("modules", "operators"),
    "auto": ("modules", "operators"),
    "module": ("operators",),
    "op": (),
}
_FALLBACK_LEVELS: dict[Level, Level] = {"op": "module", "module": "step", "auto": "step"}

# Level `auto` records a few steps at level `module`. It may save up this many, and earns one in every so many steps.
MAX_DETAILED_STEPS = 16
STEPS_PER_DETAILED_STEP = 200

# Past level `step`, falling back reads only every so many steps.
_FALLBACK_STRIDES = (10, 100, 1000)

# The other kinds tie the ranks and the steps together, so they are recorded unless they are excluded by name.
_OPTIONAL_KINDS = ("module", "op", "parameter")


class SiteSelector:
    """Applies the user's patterns to names, once for each name, and remembers the patterns that never matched."""

    def __init__(self, capture: Capture, numbers: Mapping[Any, int]) -> None:
        self._numbers = numbers
        self._include = Patterns(capture.include)
        self._exclude = Patterns(capture.exclude)
        self._save = Patterns(capture.save)
        self._saves_all = capture.task == "tensor"
        self._shards = DeclaredShards(capture.shards)
        self._scope: tuple[str, ...] = capture.scope or ()
        self._operator_calls = [operator_call(bound) for bound in self._scope]
        self.has_operator_scope = any(self._operator_calls)
        # For each end of the scope, this step's calls so far of the operator that it names.
        self._num_calls = [0, 0]
        self._sites: dict[tuple[str, str, str | None], Site] = {}
        self._unmatched = {
            "include": self._include.unmatched,
            "exclude": self._exclude.unmatched,
            "save": self._save.unmatched,
            "scope": set(self._scope),
            "shards": self._shards.unmatched,
        }

    def get(self, kind: str, name: str, module: str | None = None) -> Site:
        """The site of this name. `module` names the module that it lies in."""
        key = (kind, name, module)
        site = self._sites.get(key)
        if site is None:
            site = self._sites[key] = self._select(kind, name, module)
        return site

    def starts_scope(self, name: str) -> bool:
        return bool(self._scope) and self._matches_scope(self._scope[0], name)

    def ends_scope(self, name: str) -> bool:
        return bool(self._scope) and self._matches_scope(self._scope[1], name)

    def count_operator(self, name: str) -> list[bool]:
        """Count a call of an operator. Returns whether it starts the scope, and whether it ends it."""
        is_bound = [False, False]
        for index, call in enumerate(self._operator_calls):
            if call is not None and matches(call[0], name, or_inside=False):
                is_bound[index] = self._num_calls[index] == call[1]
                self._num_calls[index] += 1
            if is_bound[index]:
                self._unmatched["scope"].discard(self._scope[index])
        return is_bound

    def begin_step(self) -> None:
        self._num_calls = [0, 0]

    def track_unmatched(self, option: str, patterns: set[str]) -> None:
        """Report on the patterns of one more option. The caller takes each out of the set once it has matched."""
        self._unmatched[option] = patterns

    def unmatched(self) -> dict[str, list[str]]:
        """By option, what the user has named and nothing has matched so far."""
        return {option: sorted(patterns) for option, patterns in self._unmatched.items()}

    def _select(self, kind: str, name: str, module: str | None) -> Site:
        is_included = self._include.match(name, module)
        is_excluded = self._exclude.match(name, module)
        is_saved = self._save.match(name, module)
        must_be_named = bool(self._include.globs) and kind in _OPTIONAL_KINDS
        return Site(
            number=self._numbers[kind, name, module],
            name=name,
            module=module,
            is_selected=not is_excluded and (is_included or is_saved or not must_be_named),
            is_saved=is_saved or self._saves_all,
            shards=self._shards.by_role(kind, name),
        )

    def _matches_scope(self, pattern: str, name: str) -> bool:
        if not matches(pattern, name, or_inside=False):
            return False
        self._unmatched["scope"].discard(pattern)
        return True


class Policy:
    """What is to be read now.

    Hooks read the public attributes at every call, so those are plain values. Only the methods here change them.
    """

    # Hooks follow the training: they count steps and journal collectives.
    is_on: bool
    # Hooks also read tensors.
    is_active: bool
    # They would, but for a pause.
    is_paused: bool
    # Modules and operators are recorded: the forward pass is inside `scope`, and calls are not held.
    in_scope: bool
    holds_calls: bool
    # The modules inside a model are recorded.
    records_inner_modules: bool
    # They are at least entered, since a scope, a monitor or fix mode must know where the thread is.
    follows_inner_modules: bool
    follows_operators: bool
    # Level `auto` reads only its cheap tier in this step, and for that follows the blocks of a model.
    is_cheap_tier: bool
    follows_blocks: bool
    # The signals that other steps of this run may have, and the present level has not.
    skipped_by_level: tuple[Signal, ...]
    # Something must be saved the moment that a value turns out non-finite, so values can't come late.
    needs_values: bool

    def __init__(self, capture: Capture, site_numbers: Mapping[Any, int]) -> None:
        self.sites = SiteSelector(capture, site_numbers)
        self.wants_inputs = capture.side != "outputs"
        self.wants_outputs = capture.side != "inputs"
        self.wants_forward = capture.direction != "backward"
        self.wants_backward = capture.direction != "forward"
        self.reads_values = capture.task != "structure"
        self.saves_overflows = capture.task == "overflow" and capture.max_overflows > 0
        self.saves_later = capture.async_save
        self.keeps_batches = capture.keep_batches > 0
        self.is_on = True
        self.holds_calls = False
        self._capture = capture
        self.replays = capture.replay and capture.level in ("auto", "module") and self.reads_values
        self.has_triggers = self.replays or capture.level == "auto"
        self._next_level: Level = capture.level
        # The first step shows which parameters are replicas, and which non-finite values are expected.
        self._detailed_steps_wanted = 1
        self._detailed_steps_left: float = MAX_DETAILED_STEPS
        self.level = self._choose_level()
        self._step = capture.first_step
        self._stride = 1
        self._rank: int | None = None
        self._num_pauses = 0
        self._is_inside_scope = capture.scope is None
        self._refresh()
        self._refresh_scope()
        self._refresh_needs_values()

    def begin_step(self, step: int) -> None:
        self._step = step
        self.sites.begin_step()
        self.level = self._choose_level()
        self._refresh()

    def ask_for_detail(self, num_steps: int) -> None:
        """Level `auto` then records the next steps at level `module`, as far as its budget goes. Any thread may ask."""
        self._detailed_steps_wanted = max(self._detailed_steps_wanted, num_steps)

    def set_level(self, level: Level) -> None:
        """From the next step on. Hooks are installed for the configured level, so that is the deepest one possible."""
        if _LEVELS.index(level) > _LEVELS.index(self._capture.level):
            raise ValueError(f"level {level!r} is deeper than the hooks of level {self._capture.level!r} can see")
        self._next_level = level

    def fall_back(self) -> str | None:
        """Read less from the next step on. Returns what is still recorded, or None if it can't be less."""
        if self._next_level in _FALLBACK_LEVELS:
            self.set_level(_FALLBACK_LEVELS[self._next_level])
            return f'at level "{self._next_level}"'
        for stride in _FALLBACK_STRIDES:
            if stride > self._stride:
                self._stride = stride
                return f"values only in every {stride}th step"
        return None

    def set_rank(self, rank: int) -> None:
        """Until the rank is known, it counts as one of `ranks`."""
        self._rank = rank
        self._refresh()

    def pause(self) -> None:
        """Read no tensors until the matching `resume`. Pauses may nest."""
        self._num_pauses += 1
        self._refresh()

    def resume(self) -> None:
        self._num_pauses -= 1
        self._refresh()

    def hold_calls(self, is_held: bool) -> None:
        """While they are held, no module or operator is recorded, and all else is."""
        self.holds_calls = is_held
        self._refresh_scope()

    def enter_module(self, name: str) -> None:
        """Open the scope, if this is its first module."""
        if self.sites.starts_scope(name):
            self._is_inside_scope = True
            self._refresh_scope()

    def leave_module(self, name: str) -> None:
        """Close the scope, if this is its last module."""
        if self.sites.ends_scope(name):
            self._is_inside_scope = False
            self._refresh_scope()

    def admits_operator(self, name: str) -> bool:
        """Whether a call outside backward is in the scope. Call it once for each, since it may open or close that."""
        if not self.sites.has_operator_scope or self.holds_calls:
            return self.in_scope
        is_first, is_last = self.sites.count_operator(name)
        is_admitted = self._is_inside_scope or is_first
        self._is_inside_scope = is_admitted and not is_last
        self._refresh_scope()
        return is_admitted

    def stop_saving_overflows(self) -> None:
        self.saves_overflows = False
        self._refresh_needs_values()

    def stop_keeping_batches(self) -> None:
        self.keeps_batches = False
        self._refresh_needs_values()

    def turn_off(self) -> None:
        """For good: hooks that are still in place let every call pass."""
        self.is_on = False
        self._refresh()

    def signals_of(self, step: int) -> list[Signal]:
        """What the options and the present level ask of a step. Pauses and failures are left to `Coverage`."""
        if not self.reads_values or not self._selects(step):
            return []
        unwanted = list(_TOO_DEEP_FOR[self.level])
        if not self.wants_forward:
            unwanted.append("activations")
        if not self.wants_backward:
            unwanted.append("activation_gradients")
        return [signal for signal in SIGNALS if signal not in unwanted]

    def _choose_level(self) -> Level:
        if self._next_level != "auto":
            return self._next_level
        self._detailed_steps_left = min(self._detailed_steps_left + 1 / STEPS_PER_DETAILED_STEP, MAX_DETAILED_STEPS)
        if not self._detailed_steps_wanted:
            return "auto"
        self._detailed_steps_wanted -= 1
        if self._detailed_steps_left < 1:
            return "auto"
        self._detailed_steps_left -= 1
        return "module"

    def _selects(self, step: int) -> bool:
        if self._rank is not None and self._rank not in self._capture.ranks:
            return False
        return step % self._stride == 0 and step in self._capture.steps

    def _refresh(self) -> None:
        capture = self._capture
        is_selected = self.is_on and self._selects(self._step)
        self.is_active = is_selected and not self._num_pauses
        self.is_paused = is_selected and not self.is_active

        self.is_cheap_tier = self.level == "auto"
        self.follows_blocks = self.is_cheap_tier and is_selected
        self.records_inner_modules = self.level in ("module", "op")
        needs_inner_modules = self.records_inner_modules or bool(capture.scope or capture.monitors)
        # Fix mode changes results, so it must do the same in every step.
        self.follows_inner_modules = bool(capture.self_check.fix) or (self.is_active and needs_inner_modules)
        self.follows_operators = self.is_active and (self.level == "op" or capture.task == "kernel")
        has_all = self.level == capture.level and not self.is_cheap_tier
        self.skipped_by_level = () if has_all else _TOO_DEEP_FOR[self.level]

    def _refresh_scope(self) -> None:
        self.in_scope = self._is_inside_scope and not self.holds_calls

    def _refresh_needs_values(self) -> None:
        self.needs_values = self.saves_overflows or self.keeps_batches
