"""Which setting to use. A run's last lines, `advise`, `compare` and the page all ask here."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from ..catalogue.comfyui.routing import (
    Defaults,
    Route,
    Setting,
    can_be_sparse,
    default_is_sub_quadratic,
    route_call,
    setting_for,
)
from ..catalogue.comfyui.settings import half_dtypes, model_dtype
from ..catalogue.comfyui.version import ComfyUI
from ..catalogue.comfyui.widgets import KernelNode
from ..catalogue.kernels.record import refusal
from ..catalogue.kernels.registry import BACKENDS, SPARSE_KEYS, backends_behind
from ..catalogue.kernels.sdpa import PYTORCH_SWITCH
from ..catalogue.models.generation import Generation
from ..catalogue.models.record import Model
from ..catalogue.notes import noted
from ..results.cells import TimedCell
from ..results.result import Result, Row
from .check import damage_in
from .contest import Contest, Way, node_plan
from .estimate import Estimator, NoAnswerError, measured_defaults, rows_under
from .options import Option, StageLoad, add_up, guessed_pace, stage_load, with_stress
from .record import Advice, has_own_kernels
from .score import score_of
from .widget_options import keys_behind, present_setting, widget_settings
from .winner import Ties

_TIE_OF_ATTENTION = {"measured": 0.03, "interpolated": 0.08, "cpu": 0.15}


def _effort(key: str, setting: Setting) -> tuple[int, int]:
    """Rate how much a user must do for a setting, and then how coarse its kernel is."""
    if setting.kind == "own_kernel":
        return 4, 0
    backend = BACKENDS[key]
    if setting.value:  # a package's own choice among its modes is the safest
        steps = 1 if key in ("sa2", "sa1") or backend.precision == "exact" else 2
    else:
        steps = 3 if not setting.switch.flag else 1 if backend.package.comes_with_comfyui else 2
    return steps, backend.coarseness


def _clearly_beats(advice: Advice, option: Option) -> bool:
    ties = Ties(_TIE_OF_ATTENTION["interpolated"], advice.total_s or 0.0)
    return advice.lead is not None and ties.beats(advice.lead.as_candidate(), option.as_candidate())


class Chooser:
    """Answers from one result. `comfyui` and `max_vram_gib` replace what the result holds."""

    def __init__(self, result: Result, comfyui: ComfyUI | None = None, max_vram_gib: float | None = None) -> None:
        self.result, self._card = result, result.env.card
        self.comfyui = dataclasses.replace(comfyui, windows=result.comfyui.windows) if comfyui else result.comfyui
        self.rows = rows_under(result, self.comfyui)
        self.damage = next(damage_in(result), None)
        self.score = None if self.damage else score_of(result)
        self._card_mib = min(filter(None, (result.card_mib, 1024 * (max_vram_gib or 0))), default=None)
        self._room_mib = self._card_mib and max(0.0, self._card_mib - self.comfyui.reserved_mib(self._card_mib))
        self._pace = result.pace or guessed_pace(self.rows)
        cells = (item for row in self.rows for item in row.cells.items())
        self._kernel_only = {key for key, cell in cells if isinstance(cell, TimedCell) and cell.kernel_only}
        self._keys = result.backend_keys
        self._stress_rows = [row for row in self.rows if row.case.inputs == "large-v"]
        self._known_settings: dict[Defaults, dict[str, Setting]] = {}
        self._estimator = Estimator(result.name, self.rows, half_dtypes(self._card, self.comfyui.windows))

    def free_memory(self) -> None:
        """Hundreds of choosers may be alive at once."""
        self._estimator.forget()

    def dtype_of(self, model: Model) -> str:
        return self.result.method.dtype or model_dtype(model, self._card, self.comfyui.windows)

    def advise(self, generation: Generation, step_seconds: float | None = None) -> Advice:
        """`step_seconds` is a step's time with the default, as the user saw it. Raises NoAnswerError."""
        if self.damage:
            raise NoAnswerError(
                f"{self.result.name} was edited or damaged, so no advice is given from it ({self.damage}). "
                "Get a fresh copy, or run again."
            )
        advice = self._advice(generation, step_seconds)
        at_other_sizes = tuple(self._at_other_size(advice, other) for other in generation.other_sizes)
        return dataclasses.replace(advice, at_other_sizes=at_other_sizes, without_widget=self._without_widget(advice))

    def _at_other_size(self, advice: Advice, generation: Generation) -> Advice | None:
        """The advice stands unless its kernel is clearly beaten there."""
        try:
            other = self._advice(generation, None)
        except NoAnswerError:
            return None
        same = next((option for option in other.options if advice.lead and option.backend == advice.lead.backend), None)
        if same and same.status == "ok" and same.fits is not False and not _clearly_beats(other, same):
            return advice
        return other

    def _without_widget(self, advice: Advice) -> Option | None:
        """Find a way that beats all of a widget's values, once its node is out of the way."""
        node, best = advice.generation.decider, advice.best
        if not (node and node.menu and node.menu.is_override and best):
            return None
        free = self._advice(dataclasses.replace(advice.generation, kernel_nodes=()), None)
        return free.lead if _clearly_beats(free, best) else None

    def _advice(self, generation: Generation, step_seconds: float | None) -> Advice:
        recorded, decider = self._estimator.rows_for(generation.cases), generation.decider
        defaults = _heaviest(recorded).defaults
        rows = [Row(row.case, measured_defaults(row), row.skip, row.cells, row.sources) for row in recorded]
        remaining = iter(rows)
        loads = [stage_load(s, [next(remaining) for _ in s.cases], self._pace) for s in generation.stages]
        measured = _heaviest(rows).defaults
        settings = self._settings(measured)
        if decider:
            settings = dict.fromkeys(settings, Setting("barred")) | widget_settings(decider, measured)
        usable_keys = [key for key, setting in settings.items() if setting.kind in ("switch", "own_kernel")]
        routes = {key: self._routes(key, settings[key], rows) for key in {*usable_keys, *self._keys}}
        # A setting under which the kernel serves no call is no way to turn it on.
        offered = {key: settings[key] for key in usable_keys if any(route.backend == key for route in routes[key])}
        default_routes = [Route(row.defaults.kernel) for row in rows]
        if decider:
            if decider.menu and decider.menu.is_override:
                routes[measured.kernel] = default_routes
            baseline = self._present_value(decider, rows, loads, settings, routes)
        else:
            baseline = self._baseline(rows, loads, default_routes, defaults)
            routes[baseline.backend] = default_routes
        others = [
            self._option(key, settings[key], loads, routes[key], key in offered)
            for key in self._keys
            if key != baseline.backend
        ]
        step_seconds = step_seconds or self._captured_step_seconds(generation, baseline, others)
        rest_s = _rest_s(loads if self.result.pace else [], baseline, (step_seconds or 0.0) * generation.steps)
        baseline, *others = [self._with_gains(option, baseline, rest_s) for option in (baseline, *others)]
        by_time = sorted([baseline, *others], key=lambda o: math.inf if o.attention_s is None else o.attention_s)
        options = [option for option in by_time if option.backend not in SPARSE_KEYS]
        sparse = [o for o in by_time if o.backend in SPARSE_KEYS and any(map(can_be_sparse, generation.cases))]
        interpolated = [case for case in generation.cases if not self._estimator.has_measured(case)]
        share = _TIE_OF_ATTENTION["cpu" if self._card.kind == "cpu" else "interpolated" if interpolated else "measured"]
        usable = [
            Way(o, routes[o.backend], o.as_candidate((0, 0) if o is baseline else _effort(o.backend, o.setting)))
            for o in options
            if o.status == "ok" and o.selectable and o.fits is not False
        ]
        node = None
        if baseline.status == "ok" and baseline.setting.kind == "default" and self._node_can_serve(generation):
            node = node_plan(loads, self._room_mib, rest_s)
            node = dataclasses.replace(node, option=self._with_gains(node.option, baseline, rest_s))
        contest = Contest(rows, usable, node, Ties(share, rest_s))
        best, with_node = (way.option if way else None for way in (contest.best, contest.leading_node))
        # Without the default's time, only a lead over a kernel that stands in for it is a recommendation.
        if baseline.status == "untested" or (best is baseline and baseline.backend != defaults.kernel and not decider):
            best = None
        return Advice(
            generation,
            self.result,
            self.comfyui,
            defaults,
            options,
            sparse,
            baseline,
            best,
            with_node,
            contest.doubtful_cells(),
            offered,
            self._untested(options),
            list(dict.fromkeys([*interpolated, *(row.case for row, _ in contest.skipped_cells())])),
            baseline.attention_s + rest_s if baseline.attention_s is not None and rest_s else None,
            step_seconds,
            self._card_mib,
            self._room_mib,
        )

    def _node_can_serve(self, generation: Generation) -> bool:
        """Where a checkpoint names its own kernel, what the node would gain over that is not known."""
        return self._card.kind != "cpu" and generation.takes_auto and not has_own_kernels(generation, self.comfyui)

    def _captured_step_seconds(self, generation: Generation, baseline: Option, others: list[Option]) -> float | None:
        """Convert a capture's s/it to the default's. That needs the same card, and a kernel that we know."""
        seen = generation.seen
        if seen is None or seen.gpu != (self.result.env.gpu if self._card.kind != "cpu" else "cpu"):
            return None
        in_use = None if seen.attention == "other" else baseline
        if keys := [backend.key for backend in backends_behind(seen.attention)]:
            in_use = next((option for option in others if option.backend in keys), None)
        if in_use is None or in_use.attention_s is None or baseline.attention_s is None:
            return None
        rest_s = seen.step_seconds - in_use.attention_s / generation.steps
        return float(f"{rest_s + baseline.attention_s / generation.steps:.4g}") if rest_s > 0 else None

    def _build_of(self, key: str) -> str:
        if key not in BACKENDS or not BACKENDS[key].other_switch:
            return ""
        state = self.result.backends.get(key)
        version = (state and state.version) or getattr(self.result.env, BACKENDS[key].package.modules[0], "")
        ran = next((cell.ran for row in self.rows if (cell := row.cells.get(key)) and cell.ran), "")
        return f"{version} {ran}"

    def _routes(self, key: str, setting: Setting, rows: Sequence[Row]) -> list[Route]:
        def is_refused(row: Row) -> bool:
            if cell := row.cells.get(key):
                return cell.status == "unsupported"
            return key in BACKENDS and refusal(BACKENDS[key], row.case) is not None

        return [route_call(key, setting, row.case, row.defaults, is_refused(row), self.comfyui) for row in rows]

    def _settings(self, defaults: Defaults) -> dict[str, Setting]:
        if defaults not in self._known_settings:
            self._known_settings[defaults] = {
                key: setting_for(key, defaults, self.comfyui, self._build_of(key)) for key in (*BACKENDS, *self._keys)
            }
        return self._known_settings[defaults]

    def _baseline(
        self, rows: Sequence[Row], loads: Sequence[StageLoad], routes: Sequence[Route], defaults: Defaults
    ) -> Option:
        key, setting = _heaviest(rows).defaults.kernel, Setting("default")
        if default_is_sub_quadratic(self.result.env, defaults):
            setting = Setting("switch", PYTORCH_SWITCH)
        elif self.result.is_old or key != defaults.kernel:
            setting = Setting("unmeasured_default")
        return add_up(key, setting, loads, routes, self._room_mib)

    def _present_value(
        self,
        node: KernelNode,
        rows: Sequence[Row],
        loads: Sequence[StageLoad],
        settings: Mapping[str, Setting],
        routes: Mapping[str, Sequence[Route]],
    ) -> Option:
        """Gains are over what the widget is set to."""
        for key in keys_behind(node, node.value, _heaviest(rows).defaults):
            if key in self._keys:
                return self._option(key, settings[key], loads, routes[key], True)
        return Option(node.value or "unread", present_setting(node), "untested", notes=(noted("not_timed"),))

    def _option(
        self, key: str, setting: Setting, loads: Sequence[StageLoad], routes: Sequence[Route], selectable: bool
    ) -> Option:
        if key in self._kernel_only:
            return Option(key, setting, "untested", notes=(noted("kernel_only"),))
        option = add_up(key, setting, loads, routes, self._room_mib)
        density = BACKENDS[key].density if key in BACKENDS else None
        if selectable and density is None:
            return option
        return dataclasses.replace(option, selectable=selectable, density=density)

    def _with_gains(self, option: Option, baseline: Option, rest_s: float) -> Option:
        if stress := [cell for row in self._stress_rows if (cell := row.cells.get(option.backend))]:
            option = with_stress(option, stress)
        if option.attention_s is None or baseline.attention_s is None:
            return option
        saved_s = baseline.attention_s - option.attention_s
        step_gain = saved_s / (baseline.attention_s + rest_s) if rest_s else None
        return dataclasses.replace(option, saved_s=saved_s, step_gain=step_gain)

    def _untested(self, options: Sequence[Option]) -> list[str]:
        tested = {option.backend for option in options if option.status != "untested"}
        ruled_out = {key for key, state in self.result.backends.items() if state.state == "unsupported"}
        return [
            key
            for key, backend in BACKENDS.items()
            if backend.runs_on(self._card)
            and key not in {*tested, *ruled_out, *SPARSE_KEYS}
            and backend.replaced_by not in self.result.working
        ]


def _heaviest(rows: Sequence[Row]) -> Row:
    return max(rows, key=lambda row: row.case.flops * row.case.calls)


def _rest_s(loads: Sequence[StageLoad], baseline: Option, seen_s: float) -> float:
    """The generation's time outside attention; 0 if it is not known. What the user saw wins, if it can be true."""
    if baseline.attention_s is not None and seen_s > baseline.attention_s:
        return seen_s - baseline.attention_s
    return sum(load.rest_s for load in loads)
