"""Places a forward fault that does not come again in eager mode between two layers of the compiled model."""

from typing import Any

from probe.storage.events import LayerTensor
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.step_replay.layer_modes import LayerValuesMode, Sighting
from probe.worker_hooks.torch.step_replay.model_replay import ModelReplay
from probe.worker_hooks.torch.step_replay.origins import Inspector, Origin
from probe.worker_hooks.torch.step_replay.saved_activations import SavedSlot, saved_activations

# A layer's tensor, and whether it held the value.
Observation = tuple[LayerTensor, bool]


def add_bounds(origin: Origin, replay: ModelReplay, inspector: Inspector) -> None:
    """A compiler's fault is watched as it comes again. Any other has left its trace in what the job's pass saved."""
    was_broken = replay.kept.broken_saved
    if origin.cause != "compiler" and not was_broken:
        return
    layers = replay.name_layers()
    if not layers:
        return
    mode = LayerValuesMode(inspector, layers)
    first_node = compat.sequence_number()

    def observe(outputs: list[Any]) -> list[Observation]:
        if origin.cause == "compiler":
            return _as_seen(mode.sightings, outputs, inspector)
        with compat.unobserved():
            return _as_saved(mode.sightings, saved_activations(outputs, first_node), was_broken, inspector)

    for tensor, is_broken in replay.run_compiled(mode, observe):
        if is_broken:
            origin.first_nonfinite = tensor
            return
        origin.last_finite = tensor


def _as_seen(sightings: list[Sighting], outputs: list[Any], inspector: Inspector) -> list[Observation]:
    if not inspector.is_any_damaged(outputs):  # it does not come every time
        return []
    return [(sighting.tensor, sighting.values.is_damaged) for sighting in sightings]


def _as_saved(
    sightings: list[Sighting], saved: dict[SavedSlot, Any], was_broken: dict[SavedSlot, bool], inspector: Inspector
) -> list[Observation]:
    """This run shows which layer each slot belongs to. A graph reuses its buffers, so the bits must match too."""
    if saved.keys() != was_broken.keys():  # it has taken another way through the model
        return []
    storages = {sighting.storage for sighting in sightings}
    slots = {}
    for slot, tensor in saved.items():
        storage = inspector.storage_id(tensor)
        if storage in storages:
            slots[storage, inspector.values(tensor).fingerprint] = slot
    observations = []
    for sighting in sightings:
        found = slots.get((sighting.storage, sighting.values.fingerprint))
        if found is not None:
            observations.append((sighting.tensor, was_broken[found]))
    return observations
