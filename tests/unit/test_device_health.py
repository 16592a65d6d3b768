"""What is read from NVML, with a double for the driver, and how much memory a cgroup leaves."""

import types

import psutil
import pynvml
import pytest

from probe.storage.events import DeviceHealth
from probe.worker_hooks.capture import memory
from probe.worker_hooks.torch.device.health import Nvml


class Driver:
    def __init__(self):
        self.xids, self.num_ecc_errors, self.reasons, self.error = [], 3, 0, None

    def answer(self, value):
        if self.error:
            raise pynvml.NVMLError(self.error)
        return value

    def next_event(self, events, timeout_ms):
        assert timeout_ms == 0
        if not self.xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return types.SimpleNamespace(eventData=self.xids.pop(0))


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name in ("nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlEventSetCreate", "nvmlDeviceRegisterEvents"):
        monkeypatch.setattr(pynvml, name, lambda *args: None)
    monkeypatch.setattr(pynvml, "nvmlEventSetWait_v2", driver.next_event)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEccErrors", lambda *_: driver.answer(driver.num_ecc_errors))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: driver.answer(driver.reasons))
    return driver


def test_old_errors_and_the_power_cap_are_no_trouble(driver):
    driver.reasons = pynvml.nvmlClocksThrottleReasonSwPowerCap
    assert Nvml(3, "GPU-a").read() == DeviceHealth("cuda:3", "GPU-a")


def test_new_errors_are_kept(driver):
    nvml = Nvml(3, "GPU-a")
    driver.xids, driver.num_ecc_errors = [48, 48, 63], 5
    driver.reasons = pynvml.nvmlClocksThrottleReasonHwSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    assert nvml.read() == nvml.read() == DeviceHealth("cuda:3", "GPU-a", (48, 63), 2, "temperature")


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED])
def test_a_driver_that_does_not_answer(driver, error):
    nvml = Nvml(0, "GPU-a")
    driver.error = error
    assert nvml.read() == DeviceHealth("cuda:0", "GPU-a", is_lost=error == pynvml.NVML_ERROR_GPU_IS_LOST)


def test_the_lowest_limit_above_a_process_counts_and_cached_files_do_not(tmp_path):
    job = tmp_path / "slurm" / "job"
    (job / "task").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/slurm/job/task\n")
    for folder, limit in ((job.parent, 9000), (job, 1000), (job / "task", "max")):
        (folder / "memory.max").write_text(f"{limit}\n")
    (job / "memory.current").write_text("990\n")
    (job / "memory.stat").write_text("anon 700\nactive_file 90\ninactive_file 200\n")
    cgroup = memory.limiting_cgroup(tmp_path / "membership", tmp_path)
    assert memory.host_usage(psutil.Process(), cgroup)[1:] == (300, 1000)
