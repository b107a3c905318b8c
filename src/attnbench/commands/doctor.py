"""`doctor`: which kernels work here, why the others do not, and the remedy."""

import argparse
import dataclasses
import platform
import sys
from pathlib import Path

from ..backends.registry import BACKENDS, select_backends
from ..diagnosis.explain import explain_log, find_cause
from ..errors import CannotMeasureError
from ..identity import VERSION
from ..policy.attention import DEFAULT_SETTING, Defaults, default_is_sub_quadratic, setting_for
from ..results.cells import CheckedCell, FailedCell
from ..run.supervisor import Supervisor, torch_is_installed
from ..text import JsonDict, read_text_file, shareable, without_personal_details
from ..views.console import say, say_json, wrapped
from ..views.run_summary import environment_lines
from ..views.wording import comfyui_text
from ..workloads.case import Case
from ..workloads.suites import large_value_case
from .options import setup_from, system_notices

LOG_LIMIT_MIB = 32
_DOCTOR_TIMEOUT_S = 120.0
_LARGE_VALUE_WARNING = (
    "It is right on ordinary inputs, but fails on large values in V, which gives black frames on some models. "
    "If you see those, use another kernel."
)


def _explain(args: argparse.Namespace) -> int:
    findings = explain_log(read_text_file(Path(args.explain), LOG_LIMIT_MIB))
    if args.json:
        say_json({"findings": [dataclasses.asdict(finding) for finding in findings]})
        return 0
    for finding in findings:
        say(wrapped(f"{finding.state}: {finding.reason}"))
        say([*wrapped(f"Log: {finding.evidence}", "  "), *wrapped(f"Remedy: {finding.remedy}", "  "), ""])
    if not findings:
        say("This log shows no error. For black frames without one, run doctor, then --suite stress.")
    return 0


def _state_after_call(cell: CheckedCell | FailedCell, supervisor: Supervisor) -> JsonDict:
    if isinstance(cell, CheckedCell):
        ran = f"; it runs {cell.ran}" if cell.ran else ""
        return {"reason": f"a real call is right (relative error {cell.rel_l2:.2%}){ran}", "ran": cell.ran or None}
    cause = find_cause(cell.error, supervisor.system)
    state = cause.state if cause and cause.state in ("broken", "missing") else cell.status
    reason = f"Unknown error: {cell.error}" if state == "crashed" else cell.error
    return {
        "state": "crashed" if state in ("oom", "timeout") else state,
        "reason": f"{cause.reason} ({cell.error})" if cause else reason,
        "remedy": cell.remedy or "Use another kernel.",
    }


def _setting_of(key: str, defaults: Defaults, supervisor: Supervisor) -> str:
    if key == defaults.kernel and not default_is_sub_quadratic(supervisor.card, supervisor.env, defaults):
        return DEFAULT_SETTING
    return setting_for(key, defaults, supervisor.setup.comfyui)


def _examine(supervisor: Supervisor) -> dict[str, JsonDict]:
    """One real, checked call for each backend that loaded, and one on large values."""
    report = {
        key: {**dataclasses.asdict(state), "source": shareable(supervisor.sources.get(key, "")) or None}
        for key, state in supervisor.states.items()
    }
    # Some faults spare tiny inputs.
    ordinary = Case(1, 2, 520, 128) if supervisor.env["device"] == "cpu" else Case(1, 16, 4200, 128)
    checked = supervisor.check(ordinary, supervisor.working)
    for key, cell in checked.cells.items():
        report[key].update(_state_after_call(cell, supervisor))
        if key in BACKENDS and isinstance(cell, CheckedCell):
            report[key]["how"] = _setting_of(key, checked.defaults, supervisor)
    passed = [key for key, state in report.items() if state["state"] == "ok"]
    for key, cell in supervisor.check(large_value_case("fp16"), passed).cells.items():
        if cell.status in ("wrong", "crashed"):
            report[key]["warning"] = _LARGE_VALUE_WARNING
    return report


def _report_lines(report: dict[str, JsonDict]) -> list[str]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for key, state in report.items():
        details = {
            "Loaded": state.get("source") and f"{state['version'] or ''} from {state['source']}".strip(),
            "Turn on": state.get("how"),
            "Warning": state.get("warning"),
            "Remedy": state["remedy"],
        }
        facts = (f"{state['state']}: {state['reason']}", *(f"{name}: {text}" for name, text in details.items() if text))
        groups.setdefault(facts, []).append(key)
    lines = []
    for (headline, *details_lines), keys in groups.items():
        lines += ["", *wrapped(f"{', '.join(keys)} - {headline}", "", "    ")]
        lines += [line for detail in details_lines for line in wrapped(detail, "    ")]
    return lines


def doctor_command(args: argparse.Namespace) -> int:
    if args.explain is not None:
        return _explain(args)
    keys, setup = select_backends(args.backends, args.kernel), setup_from(args)
    with Supervisor(dataclasses.replace(setup, timeout_s=setup.timeout_s or _DOCTOR_TIMEOUT_S)) as supervisor:
        try:
            supervisor.survey(keys)
            report, notices = _examine(supervisor), system_notices(supervisor)
        except CannotMeasureError as error:
            state = "broken" if torch_is_installed() else "missing"
            failed = {"state": state, "version": None, "reason": "torch does not work here", "remedy": shareable(error)}
            report, notices = dict.fromkeys(keys, failed), []
    env = supervisor.env or {"python": platform.python_version(), "platform": platform.platform()}
    notices = [shareable(notice) for notice in notices]
    if args.json:
        say_json({"env": env, "python": shareable(sys.executable), "notices": notices, "backends": report})
    else:
        system = environment_lines(env) if supervisor.env else [f"  Python  {env['python']} on {env['platform']}"]
        lines = [f"attnbench {VERSION} doctor", *system, f"  Run by  {sys.executable}"]
        lines.append(f"  For     {comfyui_text(setup.comfyui)}")
        lines += [line for notice in notices for line in wrapped(f"Note: {notice}")]
        say([without_personal_details("\n".join(lines)), *_report_lines(report)])
    return 0 if supervisor.env else 1
