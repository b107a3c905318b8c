"""A result as JSON, and back. The records' own fields say what is written and what is accepted."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

from ..base.errors import InputError
from ..base.text import JsonDict
from ..catalogue.case import DTYPE_BYTES, case_from_row, case_to_row, is_count
from ..catalogue.comfyui.routing import Defaults
from ..catalogue.machine import Environment
from .cells import CELL_STATUSES, Cell, FailedCell, TimedCell
from .result import RESULT_FORMAT, BackendState, MethodRecord, Pace, Result, Row, State

TIME_RANGE_MS = (1e-6, 1e12)
_Read = TypeVar("_Read")
_OLD_TOOL_SAMPLES = 50  # its default count


def is_number(value: Any) -> bool:
    return type(value) in (float, int) and -1e30 < value < 1e30


def _is_time(value: Any) -> bool:
    return type(value) in (float, int) and TIME_RANGE_MS[0] <= value <= TIME_RANGE_MS[1]


def _is_times(value: Any) -> bool:
    if not isinstance(value, list) or not set(map(type, value)) <= {float, int}:
        return False
    return not value or (_is_time(min(value)) and _is_time(max(value)))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_FIELD_TYPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "Time": (_is_time, "a time above zero"),
    "Amount": (lambda value: is_number(value) and value >= 0, "a number of zero or more"),
    "Count": (lambda value: is_count(value, 0), "a whole number"),
    "float": (is_number, "a number"),
    "bool": (lambda value: isinstance(value, bool), "true or false"),
    "str": (lambda value: isinstance(value, str), "text"),
    "JsonDict": (lambda value: isinstance(value, dict), "an object"),
    "Dtype": (lambda value: value in list(DTYPE_BYTES), "a dtype"),
    "State": (lambda value: value in get_args(State), f"one of {', '.join(get_args(State))}"),
    "Failure": (lambda value: value in CELL_STATUSES, f"one of {', '.join(CELL_STATUSES)}"),
    "tuple[Time, ...]": (_is_times, "a list of times"),
    "tuple[str, ...]": (_is_names, "a list of names"),
    "tuple[CellWarning, ...]": (_is_names, "a list of names"),  # a later release may know more of them
    "dict[str, Time]": (lambda value: isinstance(value, dict) and all(map(_is_time, value.values())), "a set of rates"),
}


# Each field's name, the name of its type, and whether a file must have it.
RECORD_FIELDS: dict[type, list[tuple[str, str, bool]]] = {
    kind: [
        (f.name, str(f.type).removesuffix(" | None"), f.default is f.default_factory) for f in dataclasses.fields(kind)
    ]
    for kind in (TimedCell, FailedCell, BackendState, MethodRecord, Pace, Environment)
}


def _read_record(kind: type[_Read], data: Any) -> _Read:
    if not isinstance(data, dict):
        raise InputError(f"it is {repr(data)[:40]}, not an object")
    values = {}
    for name, type_name, is_required in RECORD_FIELDS[kind]:
        value = data.get(name)
        if is_required or value is not None:
            accepts, expected = _FIELD_TYPES[type_name]
            if not accepts(value):
                raise InputError(f"{name} is {repr(value)[:40]}, not {expected}")
            values[name] = tuple(value) if type(value) is list else value
    return kind(**values)


def _at(place: str, read: Callable[..., _Read], *arguments: Any) -> _Read:
    try:
        return read(*arguments)
    except InputError as error:
        raise InputError(f"{place[:40]}: {error}") from None


def row_cells(row: JsonDict) -> Iterator[tuple[str, JsonDict]]:
    """Cells are the only objects in a row."""
    return ((key, value) for key, value in row.items() if isinstance(value, dict))


def _read_cell(data: Any) -> Cell:
    if not isinstance(data, dict) or data.get("status") != "ok":
        failed = _read_record(FailedCell, data)
        if "median_ms" in data:
            raise InputError(f"a {failed.status} cell must have an error and no median_ms")
        return failed
    if data.get("error"):
        raise InputError("an ok cell has an error")
    cell = _read_record(TimedCell, data)
    if cell.unchecked and cell.stdev_ms is not None:
        return dataclasses.replace(cell, noise=1.25 * cell.stdev_ms / cell.median_ms / math.sqrt(_OLD_TOOL_SAMPLES))
    return cell


def _read_row(data: JsonDict, backend_keys: list[str]) -> Row:
    case, skip = case_from_row(data), str(data.get("skip") or "")
    if not all(isinstance(data.get(name, ""), str) for name in ("baseline", "comfy_sdpa")):
        raise InputError("baseline is not a backend's key")
    baseline = data.get("baseline") or "sdpa"
    defaults = Defaults(baseline, data.get("comfy_sdpa") or ("sdpa" if baseline == "xformers" else baseline))
    keys = dict.fromkeys([*(key for key in backend_keys if key in data), *dict(row_cells(data))])
    cells = {key: _at(key, _read_cell, data[key]) for key in keys}
    return Row(case, defaults, skip, {} if skip else cells, for_answers=data.get("for_answers") is True)


def _read_environment(data: JsonDict) -> Environment:
    known = {name for name, _, _ in RECORD_FIELDS[Environment]}
    return _read_record(Environment, data | {"other_keys": {key: data[key] for key in data if key not in known}})


def result_from_json(document: JsonDict, name: str = "") -> Result:
    """`document` has today's sections. Raises InputError with the place of any value that breaks the format."""
    keys, in_flight = list(document["backends"]), document.get("in_flight")
    return Result(
        env=_at("env", _read_environment, document["env"]),
        backends={key: _at(f"backends, {key}", _read_record, BackendState, document["backends"][key]) for key in keys},
        rows=[_at(f"row {number}", _read_row, row, keys) for number, row in enumerate(document["configs"], 1)],
        method=_at("method", _read_record, MethodRecord, document.get("method", {})),
        tool=document.get("tool", {}),
        pace=None if document.get("pace") is None else _at("pace", _read_record, Pace, document["pace"]),
        complete=document.get("complete") is True,
        in_flight=tuple(in_flight) if isinstance(in_flight, list) else None,
        name=name,
        is_old=document["format"] == 0,
    )


def cell_to_json(cell: Cell) -> JsonDict:
    """A timed cell has every figure, null where it is not known. Text and marks are there only when set."""
    fields: JsonDict = {"status": cell.status}
    for name, _, _ in RECORD_FIELDS[type(cell)]:
        value = getattr(cell, name)
        keeps_null = isinstance(cell, TimedCell) and name not in ("kernel_only_ms", "density")
        if value != "" and value is not False and (value is not None or keeps_null):
            fields[name] = list(value) if isinstance(value, tuple) else value
    return fields


def row_to_json(row: Row) -> JsonDict:
    fields = {**case_to_row(row.case), "baseline": row.defaults.kernel}
    if row.defaults.sdpa != "sdpa":
        fields["comfy_sdpa"] = row.defaults.sdpa
    if row.for_answers:
        fields["for_answers"] = True
    if row.skip:
        fields["skip"] = row.skip
    return fields | {key: cell_to_json(cell) for key, cell in row.cells.items()}


def head_to_json(result: Result) -> JsonDict:
    head = {
        "format": RESULT_FORMAT,
        "complete": result.complete,
        "tool": result.tool,
        "method": dataclasses.asdict(result.method),
        "env": result.env.as_json(),
        "backends": {key: dataclasses.asdict(state) for key, state in result.backends.items()},
        "pace": result.pace and dataclasses.asdict(result.pace),
        "in_flight": result.in_flight,
        "answers": result.page_answers,
    }
    return {key: value for key, value in head.items() if value is not None}
