"""Writes MindSpore's dump configuration. MindSpore reads it once: as communication starts, or at the first compile."""

import atexit
import functools
import itertools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms

from probe.utils.logs import get_logger
from probe.utils.ranges import Ranges
from probe.worker_hooks.config import Capture

logger = get_logger(__name__)

VARIABLE = "MINDSPORE_DUMP_CONFIG"
# Beyond this many steps, MindSpore dumps all, and the others are thrown away.
MAX_STEPS_LISTED = 1000
# MindSpore turns the dump off on a device whose id is not listed.
MAX_DEVICES = 1024
# MindSpore's codes for `input_output` and `op_debug_mode`, and its names for statistics.
_SIDES = {"both": 0, "inputs": 1, "outputs": 2}
_MODES = {None: 0, "overflow": 3, "exception": 4}
_CATEGORIES = {"mean": ["avg"], "norm": ["l2norm"], "counts": ["nan count", "positive inf count", "negative inf count"]}


@functools.cache
def prepare(capture: Capture, rank: int | None) -> Path:
    """Write the configuration and point MindSpore at it. Returns the folder that the dumps will appear in."""
    folder = Path(tempfile.mkdtemp(prefix="probe-kernels-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    is_on_npu = ms.get_context("device_target") == "Ascend"
    if not is_on_npu and (capture.kernels.only or capture.kernels.data == "statistics"):
        logger.warning(
            "on a CPU, MindSpore can dump only whole tensors of each kernel. probe takes its records from those"
        )
    if rank is None or rank in capture.ranks:
        path = folder / "config.json"
        path.write_text(json.dumps(settings(capture, folder, is_on_npu=is_on_npu)))
        os.environ[VARIABLE] = str(path)
    return folder


def settings(capture: Capture, folder: Path, *, is_on_npu: bool) -> dict[str, Any]:
    """The content of the configuration file."""
    kernels = capture.kernels
    only = kernels.only if is_on_npu else None
    dumps_by_name = bool(kernels.names) and not only
    common = {
        "op_debug_mode": _MODES[only],
        "dump_mode": int(dumps_by_name),
        "path": _plain_path(folder),
        "net_name": "probe",
        "iteration": _iterations(capture.steps, capture.first_step),
        "saved_data": "tensor",
        "input_output": _SIDES[capture.side],
        "kernels": list(kernels.names),
        "support_device": list(range(MAX_DEVICES)),
    }
    e2e: dict[str, Any] = {"enable": kernels.synchronous or not is_on_npu, "trans_flag": True}
    if only == "overflow":
        common["input_output"] = _SIDES["both"]
        common["overflow_number"] = capture.max_overflows
    elif only == "exception":
        common["input_output"] = _SIDES["inputs"]
        common["iteration"] = "all"
    if is_on_npu and kernels.data == "statistics":
        categories = []
        for name in kernels.categories:
            categories += _CATEGORIES.get(name, [name])
        common |= {"saved_data": "statistic", "statistic_category": categories}
        e2e["stat_calc_mode"] = kernels.taken_on or ("host" if kernels.needs_host else "device")
        e2e["device_stat_precision_mode"] = kernels.precision
    return {"common_dump_settings": common, "e2e_dump_settings": e2e}


def _plain_path(folder: Path) -> str:
    """MindSpore raises at any other character, such as a dot. A descriptor, which stays open, has a plain path."""
    if re.fullmatch(r"[A-Za-z0-9_/-]+", str(folder)):
        return str(folder)
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"


def _iterations(steps: Ranges, first_step: int) -> str:
    """The steps as MindSpore's iterations, which count the runs of each graph from 0."""
    listed = list(itertools.islice(itertools.chain(*steps.spans), MAX_STEPS_LISTED + 1))
    iterations = sorted({step - first_step for step in listed if step >= first_step})
    if not iterations or len(listed) > MAX_STEPS_LISTED:
        return "all"
    return "|".join(map(str, iterations))
