"""From an error's text to its cause and remedy."""

import dataclasses
import re
import sys
from dataclasses import dataclass

from ..backends.registry import BACKENDS
from ..results.cells import FailedCell
from ..results.result import BackendState
from ..text import JsonDict, one_line, shareable
from .rules import FALLBACK_RULE, RULES, UNKNOWN_REMEDY, Rule

_MAX_LINE = 2000
_NO_DIGITS = str.maketrans("", "", "0123456789")
_PYTHON_WARNING = re.compile(r"^.*:\d+: \w*Warning: .*\n(?:  .*)?", re.MULTILINE)
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception)\b:|Error running|\bERROR[:\]]|Exception during processing")


@dataclass(frozen=True)
class System:
    """What a remedy must match. An empty field is not known."""

    python: str = ""
    torch: str = ""
    cuda: str = ""
    arch: str = ""
    windows: bool = False

    @staticmethod
    def from_env(env: JsonDict) -> "System":
        capability = re.fullmatch(r"sm_(\d+)(\d)", env.get("compute_cap", ""))
        return System(
            env.get("python") or ".".join(map(str, sys.version_info[:2])),
            env.get("torch", ""),
            env.get("cuda_rt", "").replace("n/a", ""),
            f"{capability[1]}.{capability[2]}" if capability else "",
            env.get("platform", sys.platform).lower().startswith("win"),
        )

    @staticmethod
    def from_log(log: str) -> "System":
        """A pasted log may come from another machine, so only its own lines count."""
        python = re.search(r"Python version: (\d+\.\d+)", log)
        torch = re.search(r"torch version: (\d[\w.+]*)", log, re.IGNORECASE)
        cuda = re.search(r"\+cu(\d+)(\d)", torch[1] if torch else "")
        return System(
            python[1] if python else "",
            torch[1] if torch else "",
            f"{cuda[1]}.{cuda[2]}" if cuda else "",
            windows=bool(re.search(r"[A-Z]:\\|python_embeded|DLL load|Platform: Windows", log)),
        )

    def wording(self) -> dict[str, str]:
        python = ".".join(self.python.split(".")[:2])
        tags = [
            f"torch {self.torch}" if self.torch else "your torch version",
            f"CUDA {self.cuda} (cu{self.cuda.replace('.', '')})" if self.cuda else "your torch's CUDA version",
            f"Python {python} (cp{python.replace('.', '')})" if python else "your Python version",
        ]
        return {
            "wheel": f"a wheel built for {tags[0]}, {tags[1]} and {tags[2]}",
            "python": python or "of the same version",
            "torch": self.torch or "as installed",
            "cuda": self.cuda or "as torch needs it",
            "arch": self.arch or "<your card's compute capability>",
            "triton": "triton-windows" if self.windows else "triton",
        }


@dataclass(frozen=True)
class Finding:
    kind: str
    state: str
    reason: str
    remedy: str
    evidence: str


def _apply(rule: Rule, text: str, system: System) -> Finding | None:
    match = re.search(rule.pattern, text, re.IGNORECASE)
    if not match:
        return None
    words = {**system.wording(), "name": next((group for group in match.groups() if group), "")}
    line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
    reason, remedy = (" ".join(part.format(**words).split()) for part in (rule.reason, rule.remedy))
    return Finding(rule.kind, rule.state, reason, remedy, shareable(line, 400))


def find_cause(text: str, system: System, states: tuple[str, ...] = ()) -> Finding | None:
    rules = (rule for rule in RULES if not states or rule.state in states)
    return next(filter(None, (_apply(rule, text, system) for rule in rules)), None)


def explain_cell(cell: FailedCell, log: str, system: System) -> FailedCell:
    """A failed cell with its final status, its cause and a remedy, fit to share."""
    status, error = cell.status, cell.error[:20_000]
    cause = find_cause(error, system, () if status == "crashed" else (status,))
    if status == "crashed" and (cause is None or cause.kind in ("compiler", "process_crash")):
        # A compiler, or a process that aborts, gives its real complaint only on the error stream.
        log = _PYTHON_WARNING.sub("", log).strip()
        logged = find_cause(log, system, ("broken", "oom"))
        if logged and (cause is None or logged.kind != cause.kind):
            cause, error = logged, f"{error}; it printed: {logged.evidence}"
        elif log and error.startswith("the worker"):
            error += f"; its last output: {shareable(' '.join(log.splitlines()[-3:]), 500)}"
    if cause is None:
        kind, remedy = ("unknown", UNKNOWN_REMEDY) if status == "crashed" else ("", "")
        return dataclasses.replace(cell, error=shareable(error, 600), cause=kind, remedy=remedy)
    if cause.state in ("oom", "unsupported"):
        status = "oom" if cause.state == "oom" else "unsupported"
    if status == "oom" and "out of memory" not in error:
        error = f"out of memory: {error}"  # the old viewer looks for these words
    return dataclasses.replace(cell, status=status, error=shareable(error, 600), cause=cause.kind, remedy=cause.remedy)


def _missing_remedy(key: str, reason: str, system: System) -> str:
    backend = BACKENDS[key]
    if backend.replaced_by and reason != "not installed":
        return f"None needed: {BACKENDS[backend.replaced_by].title} replaces it."
    where = backend.package.source or f"get {backend.package.name} from its authors"
    return f"To use it, install it with ComfyUI's Python: {where}. A binary must be {system.wording()['wheel']}."


def explain_backend(key: str, state: BackendState, system: System, log: str = "") -> BackendState:
    """A backend's state as the result file holds it."""
    reason, remedy = state.reason or "", None
    if state.state == "missing":
        remedy = _missing_remedy(key, reason, system)
    elif state.state == "unsupported":
        remedy = "Reinstalling will not help: use another kernel."
        if "on the CPU" in reason:
            remedy = "Run on a GPU that it supports, with a GPU build of torch."
    elif state.state == "broken":
        cause = find_cause(f"{reason[:20_000]}\n{log}", system, ("broken", "missing", "crashed", "oom"))
        reason = f"{cause.reason} ({reason})" if cause else f"Unknown error: {reason}"
        remedy = cause.remedy if cause else f"{UNKNOWN_REMEDY} The install must be {system.wording()['wheel']}."
        if state.version:
            remedy += f" Installed now: version {one_line(state.version)}."
    return dataclasses.replace(state, reason=shareable(reason, 800) or None, remedy=remedy)


def explain_log(log: str) -> list[Finding]:
    """One finding for each distinct fault in a console log, in the order of their first lines."""
    lines = [line[:_MAX_LINE].strip() for line in re.split(r"\r\n?|\n", log)]
    system = System.from_log("\n".join(lines))
    anything = re.compile("|".join(rule.pattern for rule in (*RULES, FALLBACK_RULE)), re.IGNORECASE)
    findings: dict[tuple[str, str], Finding] = {}
    harmless: set[str] = set()
    for line, number in _first_lines(lines).items():
        # Most of a long log is progress lines that differ only in their numbers.
        form = line if "rror" in line else line.translate(_NO_DIGITS)
        if form in harmless or not (anything.search(line) or _ERROR_LINE.search(line)):
            harmless.add(form)
            continue
        is_source = number and lines[number - 1].startswith('File "') and not _ERROR_LINE.match(line)
        if is_source or line.startswith('File "'):
            continue
        cause = find_cause(line, system)
        is_error = bool(_ERROR_LINE.search(line))
        fallback = _apply(FALLBACK_RULE, line, system)
        if cause and cause.kind == "unsupported_input" and not (is_error or fallback):
            continue  # start-up notices use the same words
        if cause is None and is_error:
            text = shareable(line, 400)
            cause = Finding("unknown", "unknown", f"Unknown error: {text}", UNKNOWN_REMEDY, text)
        for finding in filter(None, (cause, fallback)):
            findings.setdefault((finding.kind, finding.reason), finding)
    return _without_symptoms(list(findings.values()))


def _first_lines(lines: list[str]) -> dict[str, int]:
    """A log repeats one error for every attention call."""
    first: dict[str, int] = {}
    for number, line in enumerate(lines):
        first.setdefault(line, number)
    return first


def _without_symptoms(findings: list[Finding]) -> list[Finding]:
    kinds = {finding.kind for finding in findings}
    kept = [finding for finding in findings if not (finding.kind == "compiler" and "python_headers" in kinds)]
    known = [finding for finding in kept if finding.kind != "unknown"]
    # ComfyUI prints an error twice: once in its banner, once under the traceback.
    unknown = {
        re.sub(r"^.*?(?:Error|Exception during processing)\W+", "", finding.evidence): finding
        for finding in kept
        if finding.kind == "unknown"
    }
    fresh = [f for text, f in unknown.items() if not any(text in other.evidence for other in known)]
    return known + fresh[:20]
