"""What a supervisor and its worker say to each other, one line of JSON each."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, get_args

from ...base.text import JsonDict
from ...catalogue.case import Case
from ...catalogue.comfyui.version import ComfyUI
from ...catalogue.kernels.record import DEFAULT_PRECISION, Precision
from ...catalogue.machine import Environment
from ...results.cells import CheckedCell, FailedCell, TimedCell
from ...results.result import BackendState, Pace
from ..method import Budget, Method


@dataclass(frozen=True)
class Setup:
    """The first request."""

    comfyui: ComfyUI
    device: str | None = None
    kernels: tuple[str, ...] = ()
    max_vram: float | None = None
    timeout_s: float | None = None
    precision: Precision = DEFAULT_PRECISION  # the user's kernels are held to it


@dataclass(frozen=True)
class Load:
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    row: int
    case: Case
    keys: tuple[str, ...]
    earlier: tuple["Finished", ...] = ()  # the row's timed cells: rivals, and perhaps twins
    default: str = "sdpa"  # ComfyUI's, as far as the supervisor knows it


@dataclass(frozen=True)
class Measure:
    job: Job
    method: Method


@dataclass(frozen=True)
class Predict:
    job: Job


@dataclass(frozen=True)
class AskSpeed:
    dtypes: tuple[str, ...]
    backward: bool


@dataclass(frozen=True)
class AskPace:
    dtypes: tuple[str, ...]
    budget: Budget


@dataclass(frozen=True)
class AskDips:
    budget: Budget


@dataclass(frozen=True)
class Quit:
    pass


@dataclass(frozen=True)
class Ready:
    env: Environment
    uuid: str | None
    pid: int


@dataclass(frozen=True)
class StartFailed:
    error: str
    is_input: bool


@dataclass(frozen=True)
class Loaded:
    key: str
    state: BackendState
    source: str = ""


@dataclass(frozen=True)
class Doing:
    """The kernel that is about to run; None for the worker's own work."""

    row: int | None = None
    key: str | None = None
    expected_s: float = 0.0


@dataclass(frozen=True)
class SdpaChosen:
    """ComfyUI's order of SDPA's kernels picks another than the bare call does."""

    row: int
    key: str


@dataclass(frozen=True)
class Prediction:
    extra_bytes: int
    free_bytes: int


Outcome = TimedCell | CheckedCell | FailedCell | Prediction


@dataclass(frozen=True)
class Finished:
    row: int
    key: str
    outcome: Outcome
    windows: tuple[tuple[float, float], ...] = ()  # when it was timed; empty for the twin of an earlier cell


@dataclass(frozen=True)
class Disturbed:
    """The monitor found, after the cell was finished, that another program was using the card."""

    row: int
    key: str


@dataclass(frozen=True)
class Speed:
    dtype: str
    flops_per_s: float


@dataclass(frozen=True)
class Dips:
    are_seen: bool


@dataclass(frozen=True)
class Done:
    is_poisoned: bool = False


Request = Setup | Load | Measure | Predict | AskSpeed | AskPace | AskDips | Quit
Event = Doing | SdpaChosen | Finished | Disturbed
Reply = Event | Ready | StartFailed | Loaded | Speed | Pace | Dips | Done
_SENT_TYPES = {
    kind.__name__: kind
    for kind in get_args(
        Request | Reply | Outcome | Job | Case | Method | Budget | ComfyUI | BackendState | Environment
    )
}


def _tagged(record: Any) -> JsonDict:
    return {"@": type(record).__name__} | {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}


def _revived(fields: JsonDict) -> Any:
    if "@" not in fields:
        return fields
    kind = _SENT_TYPES[fields.pop("@")]
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def encode_message(message: Request | Reply) -> str:
    return json.dumps(message, default=_tagged)


def decode_message(line: bytes) -> Any:
    return json.loads(line, object_hook=_revived)
