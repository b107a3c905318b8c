"""The monitor against stand-ins for NVML and nvidia-smi. Field reports 19 to 22 are here."""

import sys
import time
import types

import pytest

from attnbench.measure.process.messages import Disturbed, Finished
from attnbench.measure.process.monitor import Monitor
from attnbench.measure.process.runner import record_event
from attnbench.measure.process.sensors import Reading
from attnbench.results.cells import TimedCell
from attnbench.results.reader import read_result
from support import made_up_result, save, wait_for

UUID = "aaaa-bbbb"


def fake_nvml(monkeypatch, handle=f"GPU-{UUID}", **changes):
    def by_uuid(uuid):
        if uuid != handle:
            raise LookupError
        return "ours"

    def answer(value):
        def function(*arguments):
            assert arguments[:1] in ((), ("ours",))
            if isinstance(value, Exception):
                raise value
            return value

        return function

    record = types.SimpleNamespace
    answers = {
        "nvmlInit": None,
        "nvmlSystemGetDriverVersion": b"580.1",
        "nvmlDeviceGetEnforcedPowerLimit": 450_000,
        "nvmlDeviceGetMemoryInfo": record(used=3 * 2**30),
        "nvmlDeviceGetClockInfo": 1800,
        "nvmlDeviceGetPowerUsage": 300_000,
        "nvmlDeviceGetTemperature": 70,
        "nvmlDeviceGetUtilizationRates": record(gpu=1),
        "nvmlDeviceGetCurrentClocksThrottleReasons": 0x4,
        "nvmlDeviceGetComputeRunningProcesses": [record(pid=10, usedGpuMemory=None)],  # as under WDDM
        **changes,
    }
    module = record(nvmlDeviceGetHandleByUUID=by_uuid, **{name: answer(value) for name, value in answers.items()})
    monkeypatch.setitem(sys.modules, "pynvml", module)


def just_finished(key="a"):
    return Finished(0, key, TimedCell(1.0, peak_vram_mib=111), ((time.time() - 0.1, time.time()),))


def watched_cell(own_pid=10):
    monitor = Monitor(UUID)
    monitor.own_pids.add(own_pid)
    monitor.note_idle_load()
    time.sleep(0.6)
    cell = monitor.annotate(just_finished())
    monitor.close()
    return cell, monitor.constants()


def test_the_card_is_found_by_uuid(monkeypatch):
    fake_nvml(monkeypatch)
    assert watched_cell() == (
        TimedCell(
            1.0, peak_vram_mib=3072, clock_mhz=1800, power_w=300, temperature_c=70, throttle_reasons=("power_cap",)
        ),
        {"driver": "580.1", "power_limit_w": 450, "vram_monitor": "pynvml"},
    )


@pytest.mark.parametrize("handle", [f"GPU-{UUID}", f"MIG-{UUID}"])
def test_what_cannot_be_read_is_null(monkeypatch, handle):
    refused = ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetPowerUsage", "nvmlDeviceGetCurrentClocksThrottleReasons")
    fake_nvml(monkeypatch, handle, **dict.fromkeys(refused, OSError("Not Supported")))
    cell, _ = watched_cell()
    assert (cell.peak_vram_mib, cell.power_w, cell.throttle_reasons, cell.clock_mhz) == (
        111,
        None,
        None,
        1800,
    )


def loads(*pids):
    return {"nvmlDeviceGetProcessUtilization": [types.SimpleNamespace(pid=pid, smUtil=50) for pid in pids]}


@pytest.mark.parametrize(
    ("changes", "own_pid", "warnings"),
    [
        ({"nvmlDeviceGetCurrentClocksEventReasons": 0x40}, 10, ["throttled"]),
        ({"nvmlDeviceGetUtilizationRates": types.SimpleNamespace(gpu=60)}, 10, ["gpu_busy"]),
        (loads(10, 11), 10, ["gpu_busy"]),
        (loads(10), 10, []),
        (loads(10), 7, []),  # in a container our worker has another id
        (loads(10, 11), 7, ["gpu_busy"]),
    ],
)
def test_warnings(monkeypatch, changes, own_pid, warnings):
    fake_nvml(monkeypatch, **changes)
    assert watched_cell(own_pid)[0].warnings == tuple(warnings)


def test_a_program_that_the_driver_reports_late_marks_the_cell_that_it_slowed(monkeypatch, tmp_path):
    programs = loads(10)
    fake_nvml(monkeypatch, **programs)
    monitor = Monitor(UUID)
    monitor.own_pids.add(10)
    wait_for(lambda: any(reading.shared is False for reading in monitor.readings))
    monitor.annotate(just_finished("sdpa"))
    assert list(monitor.late_warnings(waits=True)) == []
    assert monitor.annotate(just_finished("sa2")).warnings == ()
    programs["nvmlDeviceGetProcessUtilization"].append(types.SimpleNamespace(pid=11, smUtil=50))
    (event,) = monitor.late_warnings(waits=True)
    monitor.close()
    result = read_result(save(tmp_path / "a.json", made_up_result({"sdpa": 1, "sa2": 2})))
    record_event(result, event)
    assert event == Disturbed(0, "sa2")
    assert [cell.warnings for cell in result.rows[0].cells.values()] == [(), ("gpu_busy",)]


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_nvidia_smi_is_the_fall_back(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert watched_cell()[1] == {"driver": None, "power_limit_w": None, "vram_monitor": None}
    (tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\ncase "$*" in *"-i GPU-{UUID}"*) ;; *) exit 6;; esac\ncase "$*" in\n'
        "*clocks_event_reasons*) exit 2;;\n*driver_version*) echo '535.2, [N/A]';;\n"
        "*-lms*) while echo '[N/A], 1500, 99.5, 60, 0, 0x0000000000000020'; do /bin/sleep 0.1; done;;\n"
        "*) echo 0x0;;\nesac\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    cell, constants = watched_cell()
    assert constants == {"driver": "535.2", "power_limit_w": None, "vram_monitor": "nvidia-smi"}
    assert (cell.peak_vram_mib, cell.clock_mhz, cell.warnings) == (111, 1500, ("throttled",))


@pytest.mark.parametrize(("state", "warnings"), [(8, ()), (0, ("gpu_busy",)), (32, ("gpu_busy",))])
def test_a_desktops_load_at_idle_clocks_is_no_other_program(monkeypatch, state, warnings):
    load = types.SimpleNamespace(gpu=31)
    fake_nvml(monkeypatch, nvmlDeviceGetPerformanceState=state, nvmlDeviceGetUtilizationRates=load, **loads(10, 11))
    assert watched_cell()[0].warnings == warnings


@pytest.mark.parametrize(("clock_mhz", "warnings"), [(1800, ()), (1400, ("throttled",))])
def test_one_sample_of_heat_counts_only_if_it_cost_clock(clock_mhz, warnings):
    monitor, now = Monitor(None), time.time()
    earlier = [Reading(now - age, clock_mhz=1800, reasons=0) for age in (0.3, 0.2)]
    monitor._watch(types.SimpleNamespace(readings=lambda stop: [*earlier, Reading(now, None, clock_mhz, reasons=0x20)]))
    assert monitor.annotate(just_finished()).warnings == warnings
