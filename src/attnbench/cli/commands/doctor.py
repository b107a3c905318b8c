"""`doctor`: which kernels work here, why the others do not, and the remedy."""

import argparse
import dataclasses
import os
import platform
import sys
import sysconfig
from pathlib import Path

from ...base.errors import CannotMeasureError
from ...base.identity import VERSION
from ...base.privacy import names_a_person, shareable
from ...base.shell import own_command, python_to_type
from ...base.text import JsonDict, read_text_file
from ...catalogue.case import Case
from ...catalogue.comfyui.installation import comfy_python, which_python_to_use
from ...catalogue.comfyui.routing import (
    DEFAULT_SETTING,
    Defaults,
    default_is_sub_quadratic,
    setting_for,
    starting_defaults,
)
from ...catalogue.kernels.registry import BACKENDS, select_backends
from ...catalogue.suites import large_value_case
from ...diagnosis.explain import NOTHING_TO_REPAIR, find_cause
from ...diagnosis.log.report import explain_log
from ...diagnosis.rules import Scene
from ...diagnosis.suspects import suspect_of
from ...diagnosis.system import System
from ...diagnosis.verdict import Diagnosis, diagnose
from ...measure.process.sensors import unused_card_notice
from ...measure.process.supervisor import Supervisor, torch_is_installed
from ...results.cells import CheckedCell, FailedCell
from ..views.cautions import SUB_QUADRATIC_CAVEAT, large_value_fault
from ..views.console import say, say_json, wrapped
from ..views.doctor_text import diagnosis_lines, kernel_lines, log_lines
from ..views.run_summary import environment_lines
from ..views.wording import comfyui_text
from .measuring import system_notices
from .options import setup_from

LOG_LIMIT_MIB = 32
_DOCTOR_TIMEOUT_S = 120.0


def _explain(args: argparse.Namespace) -> int:
    report = explain_log(read_text_file(Path(args.explain), LOG_LIMIT_MIB))
    if args.json:
        say_json(dataclasses.asdict(report))
    else:
        say(log_lines(report))
    return 0


def _private_path(path: str) -> str:
    """A command must run, and must not name its user. From the current folder a path often does both."""
    here, home = Path.cwd(), Path(os.path.expanduser("~"))
    if not (names_a_person(path) or (Path(path).is_relative_to(here) and here != here.parent)):
        return path
    forms = [os.path.join(".", os.path.relpath(path))] if Path(path).drive == here.drive else []
    forms += [os.path.join("~", os.path.relpath(path, home))] if Path(path).is_relative_to(home) else []
    return next((form for form in forms if not names_a_person(form)), shareable(path))


def _this_python() -> JsonDict:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return {"python_command": python_to_type(_private_path(sys.executable)), "has_headers": headers.exists()}


def _state_after_call(key: str, cell: CheckedCell | FailedCell, system: System) -> JsonDict:
    if isinstance(cell, CheckedCell):
        ran = f"; it runs {cell.ran}" if cell.ran else ""
        return {"reason": f"a real call is right (relative error {cell.rel_l2:.2%}){ran}", "ran": cell.ran or None}
    suspect = suspect_of(BACKENDS.get(key))
    cause = find_cause(cell.error, Scene(system, suspect))
    state = cause.state if cause and cause.state in ("broken", "missing") else cell.status
    reason = f"Unknown error: {cell.error}" if state == "crashed" else cell.error
    return {
        "state": "crashed" if state in ("oom", "timeout") else state,
        "reason": f"{cause.reason} ({cell.error})" if cause else reason,
        "remedy": cell.remedy or NOTHING_TO_REPAIR,
    }


def _setting_of(key: str, ran: str, defaults: Defaults, supervisor: Supervisor) -> str:
    if key == defaults.kernel and not default_is_sub_quadratic(supervisor.env, defaults):
        return DEFAULT_SETTING
    return setting_for(key, defaults, supervisor.setup.comfyui, f"{supervisor.states[key].version} {ran}")


def _examine(supervisor: Supervisor) -> dict[str, JsonDict]:
    """One real, checked call for each backend that loaded, and one on large values."""
    report = {
        key: {**dataclasses.asdict(state), "source": shareable(supervisor.sources.get(key, "")) or None}
        for key, state in supervisor.states.items()
    }
    # Some faults spare tiny inputs.
    ordinary = Case(1, 2, 520, 128) if supervisor.env.is_cpu else Case(1, 16, 4200, 128)
    checked = supervisor.check(ordinary, supervisor.working)
    for key, cell in checked.cells.items():
        report[key].update(_state_after_call(key, cell, supervisor.system))
        if key in BACKENDS and isinstance(cell, CheckedCell):
            report[key]["how"] = _setting_of(key, cell.ran, checked.defaults, supervisor)
    passed = [key for key, state in report.items() if state["state"] == "ok"]
    for key, cell in supervisor.check(large_value_case("fp16"), passed).cells.items():
        if isinstance(cell, FailedCell) and (fault := large_value_fault(cell.status, cell.is_not_finite)):
            report[key]["warning"] = f"It is right on ordinary inputs, but fails on large values in V: {fault}."
    return report


def _diagnosis(report: dict[str, JsonDict], supervisor: Supervisor) -> Diagnosis:
    env, system = supervisor.env, supervisor.system
    unloadable = {key for key, state in supervisor.states.items() if state.state != "ok"}
    diagnosis = diagnose(report, unloadable, system, env.triton, own_command(_private_path))
    step = None
    if comfy_python():
        step = f"This Python is not ComfyUI's, so install nothing in it. {which_python_to_use(_private_path)} doctor"
    elif not system.maker and supervisor.setup.device is None:
        step = unused_card_notice(env.torch, env.cuda_rt)
    return dataclasses.replace(diagnosis, next_step=step or diagnosis.next_step)


def _notices(supervisor: Supervisor) -> list[str]:
    notices = system_notices(supervisor, _private_path)
    defaults = starting_defaults(supervisor.env.card, supervisor.xformers_works)
    if default_is_sub_quadratic(supervisor.env, defaults):
        notices.append(SUB_QUADRATIC_CAVEAT)
    return notices


def doctor_command(args: argparse.Namespace) -> int:
    if args.explain is not None:
        return _explain(args)
    keys, setup = select_backends(args.backends, args.kernel), setup_from(args)
    setup = dataclasses.replace(setup, timeout_s=setup.timeout_s or _DOCTOR_TIMEOUT_S)
    with Supervisor(setup, _this_python()) as supervisor:
        try:
            supervisor.survey(keys)
            report = _examine(supervisor)
            diagnosis, notices = _diagnosis(report, supervisor), _notices(supervisor)
        except CannotMeasureError as error:
            state = "broken" if torch_is_installed() else "missing"
            cause, command, _ = str(error).partition(which_python_to_use())
            remedy = f"{shareable(cause)} {command and which_python_to_use(_private_path)}".strip()
            failed = {"state": state, "version": None, "reason": "torch does not work here", "remedy": remedy}
            report, notices = dict.fromkeys(keys, failed), []
            diagnosis = Diagnosis([], ["PyTorch"], [], remedy, [])
    env = supervisor.env or {"python": platform.python_version(), "platform": platform.platform()}
    if args.json:
        summary, python = dataclasses.asdict(diagnosis), _private_path(sys.executable)
        say_json({"summary": summary, "env": env, "python": python, "notices": notices, "backends": report})
    else:
        system = environment_lines(env) if supervisor.env else [f"  Python  {env.python} on {env.platform}"]
        lines = [*system, f"  Run by  {_private_path(sys.executable)}", f"  For     {comfyui_text(setup.comfyui)}"]
        lines += [line for notice in notices for line in wrapped(f"Note: {notice}")]
        machine = "\n".join(["", "This machine", *lines])
        say([f"attnbench {VERSION} doctor", "", *diagnosis_lines(diagnosis), machine, *kernel_lines(report, diagnosis)])
    return 0 if supervisor.env else 1
