"""The kernels that an error can point to."""

import re
from collections.abc import Callable

from ..catalogue.kernels.record import WORD_START, Backend, Suspect
from ..catalogue.kernels.registry import BACKENDS


def _usual_suspect(backend: Backend) -> Suspect:
    package, flag = backend.package, backend.switch.flag if backend.switch else ""
    names = "|".join(map(re.escape, (backend.title, *package.modules)))
    turn_off = f"Remove {flag} from ComfyUI's command line, and bypass any node that selects it."
    return Suspect(
        backend.key,
        backend.title,
        traces=f"{WORD_START}(?:{names})",
        turn_off=turn_off if flag else "Bypass the node that selects it.",
        distribution=next(iter(package.distributions), ""),
        flag=flag,
        module=next(iter(package.modules), ""),
        start_word=backend.title,
    )


_ALL_SUSPECTS = (backend.suspect or _usual_suspect(backend) for backend in BACKENDS.values())
SUSPECTS = {suspect.name: suspect for suspect in sorted(_ALL_SUSPECTS, key=lambda suspect: suspect.vagueness)}


def any_suspects(pattern_of: Callable[[Suspect], str]) -> str:
    """Join one pattern of every suspect that has it."""
    return f"(?i:{'|'.join(filter(None, map(pattern_of, SUSPECTS.values())))})"


def suspect_in(text: str) -> Suspect | None:
    return next((suspect for suspect in SUSPECTS.values() if re.search(suspect.traces, text, re.IGNORECASE)), None)


def suspect_of(backend: Backend | None) -> Suspect:
    """The suspect for a kernel that the benchmark itself called. None stands for a user's own kernel."""
    distributions = backend.package.distributions if backend else ()
    for suspect in SUSPECTS.values():
        if suspect.distribution in distributions:
            return suspect
    return Suspect("", backend.title if backend else "The kernel", "", "Leave it out.", next(iter(distributions), ""))
