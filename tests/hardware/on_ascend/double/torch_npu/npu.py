"""`torch.npu`."""

import contextlib
import json
import os
import types

import torch

from .device import state

# What `transfer_to_npu` puts in the place of torch.cuda's.
__all__ = [
    *("Event", "Stream", "current_device", "current_stream", "device_count", "get_device_properties", "get_rng_state"),
    *("is_available", "is_current_stream_capturing", "is_initialized", "memory_allocated", "set_device"),
    *("set_rng_state", "synchronize"),
]

utils = types.SimpleNamespace(is_support_inf_nan=lambda: os.environ.get("INF_NAN_MODE_ENABLE") != "0")
is_available = is_initialized = lambda: True
_is_in_bad_fork = is_current_stream_capturing = lambda: False
manual_seed_all = lambda seed: None  # noqa: E731
device = stream = lambda which: contextlib.nullcontext()


class Event:
    def __init__(self, enable_timing=False):
        self.enable_timing = enable_timing

    def elapsed_time(self, end_event):
        assert self.enable_timing and end_event.enable_timing
        return 0.0

    def record(self, stream):
        pass

    def query(self):
        return True

    def synchronize(self):
        state.num_waits += 1


class Stream:
    stream_id = 0

    def __eq__(self, other):
        return isinstance(other, Stream)

    def __hash__(self):
        """The real one reads `npu_stream`, which waits until the task queue is empty."""
        state.num_waits += 1
        return 0


class NPUGraph:
    capture_begin = capture_end = replay = lambda self: None


def device_count():
    return len(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0").split(","))


def set_device(index):
    assert index < device_count()
    state.index = index


def memory_allocated(device=None):
    return 0


def get_device_properties(device=None):
    return types.SimpleNamespace(total_memory=64 << 30)


def current_device():
    return state.index


def current_stream(device=None):
    return Stream()


def synchronize(device=None):
    state.num_waits += 1


def get_rng_state(device="npu"):
    return torch.get_rng_state()


def set_rng_state(new_state, device="npu"):
    torch.set_rng_state(new_state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def init_dump():
    assert state.dump is None
    state.dump = {}


def set_dump(cfg_file):
    assert state.dump is not None
    with open(cfg_file) as file:
        state.dump = json.load(file)["dump"]


def finalize_dump():
    state.dump = None
