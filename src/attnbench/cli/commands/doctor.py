"""`doctor`: which kernels work here, why the others do not, and the remedy."""

import argparse
import dataclasses
import os
import platform
import sys
import sysconfig
from pathlib import Path

from ...advice.cautions import large_value_fault
from ...base.errors import TorchUnusableError
from ...base.identity import VERSION
from ...base.privacy import names_a_person, shareable
from ...base.shell import own_command, python_to_type
from ...base.text import JsonDict, read_text_file
from ...catalogue.case import Case
from ...catalogue.comfyui.installation import comfy_python, which_python_to_use
from ...catalogue.comfyui.routing import Defaults, Setting, default_is_sub_quadratic, setting_for, starting_defaults
from ...catalogue.kernels.registry import BACKENDS, select_backends
from ...catalogue.suites import large_value_case
from ...diagnosis.explain import NOTHING_TO_REPAIR, find_cause, finding_of_kind
from ...diagnosis.install import old_torch_remedy
from ...diagnosis.log.report import explain_log
from ...diagnosis.rules import Scene
from ...diagnosis.suspects import suspect_of
from ...diagnosis.system import System
from ...diagnosis.verdict import Diagnosis, KernelReport, diagnose
from ...measure.process.supervisor import Supervisor, torch_is_installed
from ...results.cells import CheckedCell, FailedCell
from ..views.console import say, say_json, wrapped
from ..views.doctor_text import diagnosis_lines, kernel_lines, log_lines
from ..views.notes import NOTE_TEXTS, note_text
from ..views.run_summary import environment_lines
from ..views.wording import comfyui_text, setting_text
from .measuring import new_supervisor, system_notices, unused_card_notice
from .options import setup_from

LOG_LIMIT_MIB = 32
_DOCTOR_TIMEOUT_S = 120.0

ORDINARY_GPU_CALL = Case(1, 16, 4200, 128)  # some faults spare tiny inputs
_ORDINARY_CPU_CALL = Case(1, 2, 520, 128)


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


def _note_call(report: KernelReport, key: str, cell: CheckedCell | FailedCell, system: System) -> None:
    if isinstance(cell, CheckedCell):
        ran = f"; it runs {cell.ran}" if cell.ran else ""
        report.reason, report.ran = f"a real call is right (relative error {cell.rel_l2:.2%}){ran}", cell.ran or None
        return
    scene = Scene(system, suspect_of(BACKENDS.get(key)))
    cause = find_cause(cell.error, scene) or (
        None if cell.status == "unsupported" else finding_of_kind(cell.cause, scene)
    )
    state = cause.state if cause and cause.state in ("broken", "missing") else cell.status
    reason = f"Unknown error: {cell.error}" if state == "crashed" else cell.error
    report.state = "crashed" if state in ("oom", "timeout") else state
    report.reason = f"{cause.reason} ({cell.error})" if cause else reason
    report.remedy = cell.remedy or NOTHING_TO_REPAIR


def _setting_of(key: str, ran: str, defaults: Defaults, supervisor: Supervisor) -> Setting:
    if key == defaults.kernel and not default_is_sub_quadratic(supervisor.env, defaults):
        return Setting("default")
    return setting_for(key, defaults, supervisor.setup.comfyui, f"{supervisor.states[key].version} {ran}")


def _examine(supervisor: Supervisor) -> dict[str, KernelReport]:
    """One real, checked call for each backend that loaded, and one on large values."""
    report = {
        key: KernelReport(**dataclasses.asdict(state), source=shareable(supervisor.sources.get(key, "")) or None)
        for key, state in supervisor.states.items()
    }
    checked = supervisor.check(_ORDINARY_CPU_CALL if supervisor.env.is_cpu else ORDINARY_GPU_CALL, supervisor.working)
    for key, cell in checked.cells.items():
        _note_call(report[key], key, cell, supervisor.system)
        if key in BACKENDS and isinstance(cell, CheckedCell):
            report[key].how = setting_text(_setting_of(key, cell.ran, checked.defaults, supervisor), key)
    passed = [key for key, state in report.items() if state.state == "ok"]
    for key, cell in supervisor.check(large_value_case("fp16"), passed).cells.items():
        if isinstance(cell, FailedCell) and (fault := large_value_fault(cell.status, cell.is_not_finite)):
            report[key].warning = f"It is right on ordinary inputs, but fails on large values in V: {note_text(fault)}."
    return report


def _diagnosis(report: dict[str, KernelReport], supervisor: Supervisor) -> Diagnosis:
    env, system = supervisor.env, supervisor.system
    unloadable = {key for key, state in supervisor.states.items() if state.state != "ok"}
    diagnosis = diagnose(report, unloadable, system, env.triton, own_command(_private_path))
    step = None
    if comfy_python():
        step = f"This Python is not ComfyUI's, so install nothing in it. {which_python_to_use(_private_path)} doctor"
    elif not system.maker and supervisor.setup.device is None:
        step = unused_card_notice(env.torch, env.cuda_rt)
    return dataclasses.replace(diagnosis, next_step=step, remedy_given=None) if step else diagnosis


def _notices(supervisor: Supervisor) -> list[str]:
    notices = system_notices(supervisor, _private_path)
    defaults = starting_defaults(supervisor.env.card, supervisor.xformers_works)
    if default_is_sub_quadratic(supervisor.env, defaults):
        notices.append(NOTE_TEXTS["sub_quadratic"])
    return [*notices, *filter(None, [old_torch_remedy(System.from_env(supervisor.env))])]


def _report_json(report: KernelReport) -> JsonDict:
    return {
        name: value for name, value in dataclasses.asdict(report).items() if value or name not in ("how", "warning")
    }


def doctor_command(args: argparse.Namespace) -> int:
    if args.explain is not None:
        return _explain(args)
    keys, setup = select_backends(args.backends, args.kernel), setup_from(args)
    setup = dataclasses.replace(setup, timeout_s=setup.timeout_s or _DOCTOR_TIMEOUT_S)
    with new_supervisor(setup, _this_python()) as supervisor:
        try:
            supervisor.survey(keys)
            report = _examine(supervisor)
            diagnosis, notices = _diagnosis(report, supervisor), _notices(supervisor)
        except TorchUnusableError as error:
            remedy = f"{shareable(error.cause)} {which_python_to_use(_private_path) if error.suggests_python else ''}"
            state, remedy = "broken" if torch_is_installed() else "missing", remedy.strip()
            report = dict.fromkeys(keys, KernelReport(state, None, "torch does not work here", remedy))
            diagnosis, notices = Diagnosis([], ["PyTorch"], [], remedy, [], remedy), []
    env, python = supervisor.env, _private_path(sys.executable)
    if args.json:
        facts = env.as_json() if env.gpu else {"python": platform.python_version(), "platform": platform.platform()}
        summary = {name: value for name, value in dataclasses.asdict(diagnosis).items() if name != "remedy_given"}
        backends = {key: _report_json(one) for key, one in report.items()}
        say_json({"summary": summary, "env": facts, "python": python, "notices": notices, "backends": backends})
    else:
        lines = (
            environment_lines(env) if env.gpu else [f"  Python  {platform.python_version()} on {platform.platform()}"]
        )
        lines += [f"  Run by  {python}", f"  For     {comfyui_text(setup.comfyui)}"]
        lines += [line for notice in notices for line in wrapped(f"Note: {notice}")]
        machine = "\n".join(["", "This machine", *lines])
        say([f"attnbench {VERSION} doctor", "", *diagnosis_lines(diagnosis), machine, *kernel_lines(report, diagnosis)])
    return 0 if env.gpu else 1
