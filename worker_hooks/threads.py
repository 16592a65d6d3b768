"""The threading model: which thread may read a model's tensors, and which one ends the steps.

A model belongs to the thread that trained it last, or to the one that called it last while no living thread trains it.
One thread, the stepping thread, drives the step clock. What the others do is recorded in the step that is open.
"""

import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

# In a lone process, a thread that trains takes the steps over from one that has not trained for this long.
IDLE_AFTER_S = 60.0


class _Lifetime:
    """Only a thread's local storage holds it, so it is freed when the thread ends."""


@dataclass(eq=False)
class ThreadState:
    """What is known of a thread. `threading.current_thread` is avoided, since it would list C++ threads for good."""

    lifetime: weakref.ref[_Lifetime]
    ident: int
    # When it last began a backward pass or an update.
    trained_at_s: float | None = None

    @property
    def is_alive(self) -> bool:
        return self.lifetime() is not None


@dataclass(eq=False)
class Ownership:
    """Which threads use one model."""

    owner: ThreadState
    trainers: frozenset[ThreadState] = field(default_factory=frozenset)

    def has_other_trainer(self, thread: ThreadState) -> bool:
        return any(trainer is not thread and trainer.is_alive for trainer in self.trainers)


class _Local(threading.local):
    def __init__(self) -> None:
        self.lifetime = _Lifetime()
        self.state = ThreadState(weakref.ref(self.lifetime), threading.get_ident())


class Threads:
    """Each method speaks of the thread that calls it. The one that makes this object is the first stepping thread."""

    def __init__(self) -> None:
        self.is_lone_process = True
        self._local = _Local()
        self._attached = self._stepping = self.current
        self._stepping_has_called_model = False
        # The steps follow these models, if another thread goes on to train them.
        self._stepping_models: weakref.WeakSet[Ownership] = weakref.WeakSet()
        self._lock = threading.RLock()

    @property
    def current(self) -> ThreadState:
        return self._local.state

    @property
    def is_stepping(self) -> bool:
        return self._local.state is self._stepping

    @property
    def stepping_ident(self) -> int:
        return self._stepping.ident

    @property
    def is_attached(self) -> bool:
        """Whether this thread has started the recording."""
        return self._local.state is self._attached

    @property
    def trains_aside(self) -> bool:
        """Whether this thread trains, while another one ends the steps."""
        return not self.is_stepping and self.current.trained_at_s is not None

    def note_call(self, model: Ownership | None) -> None:
        """A model is about to run. Until some thread trains, that may make this one the stepping thread."""
        thread = self.current
        if model is not None and model.owner is not thread and not model.has_other_trainer(thread):
            model.owner = thread
        with self._lock:
            stepping = self._stepping
            if stepping.trained_at_s is None and (
                thread is self._attached or not (self._stepping_has_called_model and stepping.is_alive)
            ):
                self._stepping = thread
                self._stepping_has_called_model = True

    def note_training(self, models: Iterable[Ownership]) -> bool:
        """A backward pass or an update of these models is about to run. Returns whether the steps have moved here."""
        thread = self.current
        models = list(models)
        with self._lock:
            thread.trained_at_s = time.monotonic()
            for model in models:
                model.owner = thread
                if thread not in model.trainers:
                    model.trainers = frozenset({thread, *(other for other in model.trainers if other.is_alive)})
            has_moved = thread is not self._stepping and self._take_over(thread, models)
            if thread is self._stepping:
                self._stepping_models.update(models)
        return has_moved

    def inherit(self, models: Iterable[Ownership]) -> None:
        """Take over the steps and these models, from threads that have ended."""
        if not self._stepping.is_alive:
            self._stepping = self.current
        for model in models:
            if not model.owner.is_alive:
                model.owner = self.current

    def _take_over(self, thread: ThreadState, models: list[Ownership]) -> bool:
        if not any(model in self._stepping_models for model in models):
            if thread is not self._attached and self._is_still_training(self._stepping):
                return False
            self._stepping_models.clear()
        self._stepping = thread
        return True

    def _is_still_training(self, thread: ThreadState) -> bool:
        if thread.trained_at_s is None or not thread.is_alive:
            return False
        # Ranks must all decide alike, so among several no time counts.
        return not self.is_lone_process or time.monotonic() - thread.trained_at_s < IDLE_AFTER_S
