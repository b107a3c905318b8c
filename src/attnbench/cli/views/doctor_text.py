"""What doctor prints."""

from ...diagnosis.log.report import LogReport
from ...diagnosis.verdict import Diagnosis, KernelReport
from .console import with_commands, wrapped

_NOTHING_RECOGNISED = (
    "Whether attention has a fault is unknown: no line of this log matches one that attnbench knows. Some faults print "
    "nothing: for black frames or noise, run doctor without --explain, then --suite stress."
)


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines = wrapped(f"Works: {', '.join(diagnosis.works) or 'nothing'}.")
    if diagnosis.faulty:
        lines += wrapped(f"Installed, but does not work: {', '.join(diagnosis.faulty)}.")
    lines += wrapped(f"Worth installing on this card: {', '.join(diagnosis.worth_installing) or 'nothing more'}.")
    lines += with_commands(f"Next step: {diagnosis.next_step}")
    if diagnosis.fatal_flags:
        lines += wrapped(
            "Warning: a flag whose package is missing or broken stops ComfyUI from starting. "
            f"Here, do not add {' or '.join(diagnosis.fatal_flags)} before its package works."
        )
    return lines


def kernel_lines(report: dict[str, KernelReport], diagnosis: Diagnosis) -> list[str]:
    """Backends with the same facts share a paragraph."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for key, state in report.items():
        remedy = state.remedy
        if remedy and remedy == diagnosis.remedy_given:
            remedy = "the next step, above."
        details = {
            "Loaded": state.source and f"{state.version or ''} from {state.source}".strip(),
            "Turn on": state.how,
            "Warning": state.warning,
            "Remedy": remedy,
        }
        facts = (f"{state.state}: {state.reason}", *(f"{name}: {text}" for name, text in details.items() if text))
        groups.setdefault(facts, []).append(key)
    lines = []
    for (headline, *details_lines), keys in groups.items():
        lines += ["", *wrapped(f"{', '.join(keys)} - {headline}", "", "    ")]
        lines += [line for detail in details_lines for line in with_commands(detail, "    ")]
    return lines


def log_lines(report: LogReport) -> list[str]:
    lines = []
    for finding in report.findings:
        lines += wrapped(f"{finding.state}: {finding.reason}")
        if finding.evidence[:60] not in finding.reason:
            lines += wrapped(f"Log: {finding.evidence}", "  ")
        if finding.state != "unrelated" or finding.stopped:
            lines += with_commands(f"Remedy: {finding.remedy}", "  ")
        lines.append("")
    if all(finding.state == "unrelated" for finding in report.findings):
        lines += wrapped(_NOTHING_RECOGNISED, "", "")
    notes = (
        report.notes if report.active_backend else ["The log does not say which attention was in use.", *report.notes]
    )
    return lines + [line for note in notes for line in wrapped(note)]
