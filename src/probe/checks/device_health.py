"""Says what the driver knew of a rank's GPU."""

import re
from collections.abc import Iterable

from probe.analysis.state.rank import Rank
from probe.utils import formatting

MAX_DEVICES_SHOWN = 3
HARDWARE_ADVICE = "take that device out of service, look for the Xid in its host's kernel log, and resume elsewhere"
_DEVICE_ERROR = re.compile(r"AcceleratorError|CUDA error|CU(BLAS|DNN)_STATUS|\bECC\b|NPU function error|\bACL\b")
# A faulty kernel or a kill brings these about on a sound device.
_APPLICATION_XIDS = frozenset((13, 31, 43, 45))


def is_device_error(error: str | None) -> bool:
    return bool(error and _DEVICE_ERROR.search(error))


def has_failed(rank: Rank) -> bool:
    """Whether its hardware is known to be at fault."""
    health = rank.device_health
    if health is None:
        return False
    return health.is_lost or health.num_ecc_errors > 0 or not _APPLICATION_XIDS.issuperset(health.xids)


def trouble_lines(ranks: Iterable[Rank]) -> list[str]:
    return [line(rank) for rank in ranks if _troubles(rank)][:MAX_DEVICES_SHOWN]


def line(rank: Rank) -> str:
    health = rank.device_health
    if health is None:
        device = rank.manifest.device or "its device"
        return f"rank {rank.number} ran on {device} of host {rank.manifest.host}, whose driver was not asked"
    report = ", ".join(_troubles(rank)) or "no Xid, ECC error or throttling"
    return f"for {health.device} ({health.uuid}) of host {rank.manifest.host}, NVML reports {report}"


def _troubles(rank: Rank) -> list[str]:
    health = rank.device_health
    if health is None:
        return []
    troubles = [f"Xid {xid}" for xid in health.xids]
    if health.num_ecc_errors:
        troubles.append(formatting.count(health.num_ecc_errors, "uncorrected ECC error"))
    if health.throttled_by:
        troubles.append(f"throttling by {health.throttled_by}")
    if health.is_lost:
        troubles.append("that it has lost the device")
    return troubles
