"""Stand-ins for whole machines. Names, sizes and readings follow the drivers' formats; the speeds are made up.

`enter` makes this process, and so a supervisor or its worker, see one. Kernels run on small tensors, and cost the time
and memory of the real shape.
"""

import contextlib
import dataclasses
import itertools
import os
import platform
import sys
import time
import types
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

MIB = 2**20
UUID = "0a1b2c3d-1111-2222-3333-444455556666"
WINDOWS = "Windows-11-10.0.26100-SP0"
FORK = "2.2.0+cu130torch2.10.0andhigher.post6"


@dataclass(frozen=True)
class Profile:
    name: str
    mib: int
    capability: tuple
    tflops: dict  # by the start of a backend's key; the longest wins
    packages: dict  # stand-in folder: distribution and version
    sensor: str = "pynvml"
    desktop_mib: int = 700
    desktop_load: int = 2
    unseen_mib: int = 0  # in use, but missing from CUDA's figure
    platform: str = WINDOWS
    torch: str = "2.13.0+cu130"
    gfx: str = ""
    sage_arch: str = ""
    has_dips: bool = False


KITCHEN = {"kitchen": ("comfy_kitchen", "0.2.44")}
SAGE = {"sage2": ("sageattention", FORK), **KITCHEN}
RTX_2060 = Profile("NVIDIA GeForce RTX 2060", 6144, (7, 5), {"sdpa": 18, "ck": 30}, KITCHEN, "nvidia-smi")
LAPTOP = Profile(
    "NVIDIA GeForce RTX 4060 Laptop GPU",
    8188,
    (8, 9),
    {"sdpa": 17, "sdpa_cudnn": 30, "sa2": 72, "sa2_fp16": 48, "sa2_fp8_fp32": 60, "ck": 55},
    SAGE,
    desktop_mib=1900,
    desktop_load=31,
    sage_arch="sm89",
)
RX_7800_XT = Profile(
    "AMD Radeon RX 7800 XT",
    16368,
    (11, 0),
    {"sdpa": 24, "sa2": 40, "ck": 30},
    {"sage_autotune": ("sageattention", "2.2.0"), **KITCHEN},
    sensor="",
    platform="Linux-6.14.0-x86_64-with-glibc2.39",
    torch="2.12.0+rocm7.2",
    gfx="gfx1101",
)
PROFILES = {
    "2060": RTX_2060,
    "4060": LAPTOP,
    "5090": Profile(
        "NVIDIA GeForce RTX 5090",
        32607,
        (12, 0),
        {"sdpa": 110, "sdpa_cudnn": 210, "sa2": 500, "sa2_fp8": 470, "sa2_fp16": 300, "sa3": 800, "ck": 420},
        {**SAGE, "sage3": ("sageattn3", "1.0.0")},
        sage_arch="sm120",
    ),
    "7800": RX_7800_XT,
    "7600": dataclasses.replace(RX_7800_XT, name="AMD Radeon RX 7600", mib=8176, gfx="gfx1102", packages=KITCHEN),
    "4060 full": dataclasses.replace(LAPTOP, unseen_mib=6200),
    "2060 torch 2.4": dataclasses.replace(RTX_2060, torch="2.4.1+cu124"),
    "4060 torch 2.4": dataclasses.replace(LAPTOP, torch="2.4.1+cu124"),
}
AT_WORK = Path("at-work")  # the worker's process id, once a kernel has run


def readings(profile, number):
    """By nvidia-smi's field names. Under load the card is at its power cap, and now and then flags heat."""
    common = {"name": profile.name, "uuid": f"GPU-{UUID}", "driver_version": "581.57", "enforced.power.limit": 115}
    used = profile.desktop_mib + profile.unseen_mib
    names = ("pstate", "clocks.sm", "utilization.gpu", "power.draw", "temperature.gpu", "clocks_event_reasons.active")
    values = (8, 210, profile.desktop_load, 9.5, 44, 0x1)
    if AT_WORK.exists():
        values = (0, 2400, 98, 114.2, 71, 0x24 if number % 40 == 7 else 0x4)
    return {**common, "memory.used": used, **dict(zip(names, values, strict=True))}


def nvidia_smi(profile, arguments):
    fields = arguments[0].removeprefix("--query-gpu=").split(",")
    forms = {"pstate": "P{}", "clocks_event_reasons.active": "0x{:016X}"}
    for number in itertools.count() if "-lms" in arguments else [0]:
        print(", ".join(forms.get(f, "{}").format(readings(profile, number)[f]) for f in fields), flush=True)
        time.sleep(0.2 if "-lms" in arguments else 0)


def _nvml(profile):
    numbers = itertools.count()

    def field(name, then=lambda value: value):
        return lambda *arguments: then(readings(profile, 0)[name])

    def process_loads(handle, since_us):
        worker = AT_WORK.exists() and AT_WORK.read_text()
        loads = {1404: 3, int(worker): 95} if worker else {1404: profile.desktop_load, 2208: profile.desktop_load}
        return [SimpleNamespace(pid=pid, smUtil=load) for pid, load in loads.items()]

    module = types.ModuleType("pynvml")
    vars(module).update(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=["card"].__getitem__,
        nvmlDeviceGetHandleByUUID={f"GPU-{UUID}": "card"}.__getitem__,
        nvmlDeviceGetName=field("name"),
        nvmlSystemGetDriverVersion=field("driver_version"),
        nvmlDeviceGetEnforcedPowerLimit=field("enforced.power.limit", lambda watts: watts * 1000),
        nvmlDeviceGetMemoryInfo=field("memory.used", lambda mib: SimpleNamespace(used=mib * MIB)),
        nvmlDeviceGetClockInfo=field("clocks.sm"),
        nvmlDeviceGetPowerUsage=field("power.draw", lambda watts: int(watts * 1000)),
        nvmlDeviceGetTemperature=field("temperature.gpu"),
        nvmlDeviceGetUtilizationRates=field("utilization.gpu", lambda load: SimpleNamespace(gpu=load)),
        nvmlDeviceGetPerformanceState=field("pstate"),
        nvmlDeviceGetCurrentClocksEventReasons=lambda card: readings(profile, next(numbers))[
            "clocks_event_reasons.active"
        ],
        nvmlDeviceGetProcessUtilization=process_loads,
        nvmlDeviceGetComputeRunningProcesses=lambda card: process_loads(card, 0),
    )
    return module


def _pretend_torch(profile):
    import torch

    is_amd, total = bool(profile.gfx), profile.mib * MIB
    properties = SimpleNamespace(name=profile.name, total_memory=total, gcnArchName=profile.gfx)
    properties.major, properties.minor = profile.capability
    if not profile.torch.startswith("2.4"):
        properties.uuid = UUID
    torch.__version__, cuda = profile.torch, profile.torch[-3:]
    torch.version.cuda, torch.version.hip = (None, "7.2.26015") if is_amd else (f"{cuda[:2]}.{cuda[2]}", None)
    torch.backends.cuda.is_flash_attention_available = lambda: profile.platform != WINDOWS
    vars(torch.cuda).update(
        set_device=lambda index: None,
        get_device_properties=lambda index: properties,
        get_per_process_memory_fraction=lambda: 1.0,
        set_per_process_memory_fraction=lambda fraction: None,
        get_allocator_backend=lambda: "native" if is_amd else "cudaMallocAsync",
        mem_get_info=lambda: (total - profile.desktop_mib * MIB, total),
        memory_reserved=lambda: 0,
    )


def _sdpa_kernels(profile, case):
    """Those that take this call, in PyTorch's own order."""
    if profile.gfx:
        return ["flash", "efficient", "math"]
    if profile.capability < (8, 0):
        return ["math"] if case.dtype == "bf16" else ["efficient", "math"]
    return ["efficient", "math", "cudnn"]


def _open_device(profile, cap_gib):
    import torch

    from attnbench.catalogue.kernels import sdpa
    from attnbench.catalogue.layout import output_bytes
    from attnbench.measure import calls, inputs, memory, stopwatch
    from attnbench.measure.device import GpuDevice
    from attnbench.measure.process import row, worker
    from attnbench.results.result import Pace
    from simulated_gpu import SimulatedGpu, only_loads_the_card

    _pretend_torch(profile)
    gpu, now = SimulatedGpu(), SimpleNamespace(case=None, peak=0)
    GpuDevice.__init__(gpu, 0, cap_gib)
    gpu.name, gpu.claim_memory = "cpu", lambda: GpuDevice.claim_memory(gpu)
    gpu.peak_of = lambda function, needed=True: (function(), now.peak)

    def small_inputs(case, device, seed):
        now.case = case
        small = {"batch": 1, "heads": 1, "kv_heads": 0, "seq": 72, "kv_len": 0, "strides": (), "mask_shape": ()}
        return inputs.Inputs(dataclasses.replace(case, **small), device, seed)

    def choice(case, operands, order=()):
        usable = _sdpa_kernels(profile, case)
        return next(name for name in order or usable if name in usable)

    def costing(call, *arguments, make=calls.KernelCall.use):
        make(call, *arguments)
        case, key, run = now.case, call.ran if call.ran.startswith("sdpa") else call.backend.key, call.run
        tflops = profile.tflops[max((start for start in profile.tflops if key.startswith(start)), key=len)]

        def costly_run():
            if not AT_WORK.exists():
                AT_WORK.write_text(str(os.getpid()))
            if key.startswith("sdpa") and key.removeprefix("sdpa_") not in _sdpa_kernels(profile, case):
                raise RuntimeError("No available kernel. Aborting execution.")
            if key == "sa2_fp16_cuda" and profile.capability[0] != 8:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            per_pair = {"sdpa_math": 8, "sa3": 6 / 128, "sa3_per_block_mean": 6 / 128}.get(key, 0)
            now.peak = int(call.backend.memory_in_outputs * output_bytes(case) + per_pair * case.pairs)
            gpu.work(case.flops / tflops / 1e9 * (6 if key == "sdpa_math" else 1), 0.05)
            return None if only_loads_the_card() else run()

        call.run = costly_run

    AT_WORK.unlink(missing_ok=True)
    row.Inputs = memory.Inputs = small_inputs
    row.sdpa_choice = sdpa.sdpa_choice = choice
    calls.KernelCall.use = costing
    torch.nn.attention.sdpa_kernel = lambda backends: contextlib.nullcontext()
    stopwatch.time = SimpleNamespace(perf_counter=lambda: gpu.host_ms / 1000)
    worker.measure_pace = lambda device, dtypes, budget: Pace(dict.fromkeys(dtypes, profile.tflops["ck"]), 0.01)
    worker.clock_has_dips = lambda device, budget: profile.has_dips
    if profile.sage_arch:
        __import__("sageattention").ARCH = profile.sage_arch
    return gpu


def install_machine(name, site, setup=""):
    """Write what makes a Python with this folder on its path see that machine. Returns the variables for it."""
    from support import STAND_INS, environment

    profile = PROFILES[name]
    site.mkdir()
    (site / "sitecustomize.py").write_text(f"import card_profiles\n{setup}\ncard_profiles.enter({name!r})\n")
    for distribution, version in profile.packages.values():
        (folder := site / f"{distribution}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
    if profile.sensor:
        (site / "nvidia-smi").write_text(f'#!/bin/sh\nexec "{sys.executable}" -E "{__file__}" "{name}" "$@"\n')
        (site / "nvidia-smi").chmod(0o755)
    return environment(site, *(STAND_INS / one for one in profile.packages), PATH=f"{site}:{os.defpath}")


def enter(name):
    from attnbench.catalogue.comfyui.installation import choose_comfyui
    from attnbench.measure.process import worker

    profile = PROFILES[name]
    platform.platform, platform.python_version = (lambda: profile.platform), (lambda: "3.13.9")
    choose_comfyui.__defaults__ = (profile.platform == WINDOWS,)
    sys.modules["pynvml"] = _nvml(profile) if profile.sensor == "pynvml" else None
    worker.open_device = lambda choice, cap_gib: _open_device(profile, cap_gib)


if __name__ == "__main__":
    nvidia_smi(PROFILES[sys.argv[1]], sys.argv[2:])
