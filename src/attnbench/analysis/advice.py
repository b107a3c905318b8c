"""Which setting to use: each backend's calls added up, with ComfyUI's own fall-backs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ..backends.record import Switch
from ..backends.registry import BACKENDS
from ..backends.sdpa import PYTORCH_SWITCH
from .runs import SlimCell, SlimRow

NO_SWITCH = "ComfyUI has no switch for it"
DEFAULT_SETTING = "no flag (ComfyUI's default)"
_NOT_MEASURED = SlimCell("unsupported", error="no time is known for one of the calls")


@dataclass(frozen=True)
class Option:
    backend: str
    how: str
    status: str
    attention_s: float | None = None
    saved_s: float | None = None
    noise_s: float = 0.0
    extra_vram_mib: float | None = None
    predicted_vram_mib: float | None = None
    rel_l2: float | None = None
    selectable: bool = True
    large_values: str | None = None  # its status on the large-value stress input, where that is known
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Advice:
    baseline: Option
    best: Option | None  # the baseline, when nothing beats it by more than noise
    options: list[Option]


def _switch_of(key: str, rows: Sequence[SlimRow]) -> Switch | None:
    if key not in BACKENDS:
        return Switch(f"your own kernel {key}, called from a node's attention override")
    # A flag gets ComfyUI's own order of SDPA kernels, which is not always the bare call's.
    if key.startswith("sdpa"):
        return PYTORCH_SWITCH if key == _heaviest(rows).comfy_sdpa else None
    switch = BACKENDS[key].switch
    if switch and key == "fa2" and rows[0].baseline == "xformers":
        return dataclasses.replace(switch, flag=f"{switch.how} --disable-xformers")
    return switch


def _heaviest(rows: Sequence[SlimRow]) -> SlimRow:
    return max(rows, key=lambda row: row.case.flops * row.case.calls)


def _route(key: str, switch: Switch | None, row: SlimRow, checks_masks: bool) -> tuple[str, str]:
    """The backend that really serves this call under that setting, and why if it is another."""
    case, cell = row.case, row.cells.get(key)
    if switch is None:
        return key, ""
    if switch is PYTORCH_SWITCH:
        return row.comfy_sdpa, ""
    if not switch.flag and not case.patchable:
        return row.baseline, "this model ignores patch nodes"
    if switch.low_precision and not case.low_precision:
        return row.comfy_sdpa, "this model refuses low precision, so it runs SDPA"
    if cell and cell.status == "unsupported":
        # A kernel that drops a mask raises nothing, so only a ComfyUI that looks for that falls back.
        if case.mask and (switch.mask_falls_back or (switch.falls_back and checks_masks)):
            return row.comfy_sdpa, "masked calls fall back to SDPA"
        if not case.mask and switch.falls_back:
            return row.comfy_sdpa, "calls that it cannot serve fall back to SDPA"
    return key, ""


def _add_up(key: str, how: str, rows: Sequence[SlimRow], routes: Sequence[tuple[str, str]]) -> Option:
    cells = [row.cells.get(served_by, _NOT_MEASURED) for row, (served_by, _) in zip(rows, routes, strict=True)]
    notes = tuple(dict.fromkeys(why for _, why in routes if why))
    if failed := [cell for cell in cells if not cell.is_ranked]:
        worst = min(failed, key=lambda cell: cell.status in ("unsupported", "ok"))
        reason = worst.error or "only the kernel's own time is known, not the whole call's"
        return Option(key, how, "unsupported" if worst.status == "ok" else worst.status, notes=(reason,))
    seconds = [row.case.calls * cell.paid_ms / 1000 for row, cell in zip(rows, cells, strict=True)]
    warnings = {warning for cell in cells for warning in cell.warnings} & {"noisy", "gpu_busy", "throttled"}
    if sum(part for part, cell in zip(seconds, cells, strict=True) if "host_bound" in cell.warnings) > sum(seconds) / 2:
        notes += ("limited by the CPU's launch time, so this figure is rough",)
    return Option(
        key,
        how,
        "ok",
        attention_s=sum(seconds),
        noise_s=sum(part * (cell.noise or 0.0) for part, cell in zip(seconds, cells, strict=True)),
        extra_vram_mib=max((cell.extra_vram_mib for cell in cells if cell.extra_vram_mib is not None), default=None),
        rel_l2=max((cell.rel_l2 for cell in cells if cell.rel_l2 is not None), default=None),
        notes=(*notes, *sorted(warnings)),
    )


def _is_clear_gain(option: Option, baseline: Option, floor: float) -> bool:
    if option.attention_s is None or baseline.attention_s is None:
        return option.attention_s is not None
    noise_s = max(floor * baseline.attention_s, 2 * (option.noise_s + baseline.noise_s))
    return baseline.attention_s - option.attention_s > noise_s


def advise(rows: Sequence[SlimRow], noise_floor: float, checks_masks: bool) -> Advice:
    """`noise_floor` is the share of the default's time below which a gap is not believed."""
    baseline = _add_up(_heaviest(rows).baseline, DEFAULT_SETTING, rows, [(row.baseline, "") for row in rows])
    options = [baseline]
    for key in dict.fromkeys(key for row in rows for key in row.cells if key != baseline.backend):
        switch = _switch_of(key, rows)
        routes = [_route(key, switch, row, checks_masks) for row in rows]
        option = _add_up(key, switch.how if switch else NO_SWITCH, rows, routes)
        # A setting under which the kernel serves no call is no reason to recommend that kernel.
        is_used = any(served_by == key for served_by, _ in routes)
        options.append(dataclasses.replace(option, selectable=switch is not None and is_used))
    if baseline.attention_s is not None:
        options = [
            option
            if option.attention_s is None
            else dataclasses.replace(option, saved_s=baseline.attention_s - option.attention_s)
            for option in options
        ]
    baseline = options[0]
    options.sort(key=lambda option: (option.attention_s is None, option.attention_s or 0.0))
    gains = (option for option in options if option.selectable and _is_clear_gain(option, baseline, noise_floor))
    return Advice(baseline, next(gains, baseline if baseline.status == "ok" else None), options)


def with_details(advice: Advice, large_values: dict[str, str], predicted_mib: dict[str, float]) -> Advice:
    detailed = {
        option.backend: dataclasses.replace(
            option, large_values=large_values.get(option.backend), predicted_vram_mib=predicted_mib.get(option.backend)
        )
        for option in advice.options
    }
    return Advice(
        detailed[advice.baseline.backend], advice.best and detailed[advice.best.backend], [*detailed.values()]
    )
