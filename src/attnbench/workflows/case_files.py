"""Cases from a CSV or JSON file, as a spreadsheet or a person saves it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base.errors import InputError, unknown_name
from ..base.text import JsonDict, parse_json, read_text_file
from ..catalogue.case import Case, case_from_row

CASE_FILE_LIMIT_MIB = 1
MAX_CASES = 2000

_NUMBER_COLUMNS = ("batch", "heads", "seq", "head_dim", "kv_len", "kv_heads", "v_dim", "calls")
_TEXT_COLUMNS = ("label", "dtype", "causal", "mask", "lengths", "layout", "inputs", "model")
# The output of `shapes --json` is a valid case file too.
_COLUMN_ALIASES = {
    "q_len": "seq",
    "seq_len": "seq",
    "tokens": "seq",
    "dim": "head_dim",
    "headdim": "head_dim",
    "v_head_dim": "v_dim",
    "head_dim_v": "v_dim",
    "is_causal": "causal",
    "masked": "mask",
    "name": "label",
    "role": "label",
}
_IGNORED_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")
_YES = ("true", "yes", "y", "1", "x", "wahr", "vrai", "verdadero")
_NO = ("false", "no", "n", "0", "none", "falsch", "faux", "falso")


def _column_name(text: str) -> str:
    name = re.sub(r"[\s_-]+", "_", text.strip().lower())
    return _COLUMN_ALIASES.get(name, name)


def _whole_number(name: str, value: object) -> int:
    text = str(value).strip()
    if re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3})+", text):
        remedy = "write it without separators" + (", and put spaces between lengths" if name == "lengths" else "")
        raise InputError(f"{name} is {text!r}, which may be thousands or a fraction; {remedy}")
    match = re.fullmatch(r"\+?([0-9]{1,12}|[0-9]{1,3}(?:[\s'][0-9]{3}){1,3})(?:[.,]0+)?", text)
    number = int(re.sub(r"\D", "", match[1])) if match else 0
    if not number:
        raise InputError(f"{name} is {text[:40]!r}; write a whole number above 0")
    return number


def _listed_lengths(text: str) -> list[str]:
    """A comma that may mark thousands stays in its number, which is then refused. In brackets it parts a list."""
    lengths: list[str] = []
    for part in re.split(r"[ \t\r\n;+|]+|,\s+", text.strip("[], ")):
        may_be_thousands = re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", part) and not text.startswith("[")
        lengths += [part] if may_be_thousands else part.split(",")
    if padded := next((length for length in lengths if re.fullmatch("0[0-9]+", length)), None):
        raise InputError(f"lengths holds {padded[:40]!r}, which looks like the end of a number; write 1024 2048")
    return list(filter(None, lengths)) or [text]


def _field_value(name: str, value: Any) -> Any:
    word = str(value).strip().lower()
    if name in _NUMBER_COLUMNS:
        return _whole_number(name, value)
    if name == "lengths":
        return [_whole_number(name, part) for part in (value if isinstance(value, list) else _listed_lengths(word))]
    if name == "causal":
        if word not in _YES + _NO:
            raise InputError(f"causal is {word[:40]!r}; write true or false")
        return word in _YES
    if name == "mask":
        return "window" if word in _YES else "" if word in _NO else word
    if name == "layout":
        return word[:3].upper() + word[3:]
    return str(value).strip() if name == "label" else word


def _check_columns(names: list[str]) -> None:
    for name in filter(None, names):
        if name not in _NUMBER_COLUMNS + _TEXT_COLUMNS + _IGNORED_COLUMNS:
            raise unknown_name("column", name, (*_NUMBER_COLUMNS, *_TEXT_COLUMNS, "notes"))
        if names.count(name) > 1:
            raise InputError(f"column {name} appears twice; keep one")


def _case_from_record(names: list[str], values: list[Any]) -> Case:
    _check_columns(names)
    row: JsonDict = {"batch": 1}
    for position, value in enumerate(values):
        name = names[position] if position < len(names) else ""
        if value is None or value == [] or not str(value).strip() or name in _IGNORED_COLUMNS:
            continue
        if not name:
            raise InputError(f"{str(value)[:40]!r} has no column; quote any value that holds the separator")
        row[name] = _field_value(name, value)
    if row.get("label", "").lower() in ("total", "sum"):
        raise InputError("this looks like a row of totals; delete it, or give it another label")
    if "lengths" in row:
        row.setdefault("seq", sum(row["lengths"]))
    return case_from_row(row)


_Record = tuple[str, list[str], list[Any]]  # where it is, its column names, its values


def _json_records(text: str, path: Path) -> Iterator[_Record]:
    data = parse_json(text, path)
    if isinstance(data, dict):
        data = next((value for key, value in data.items() if key.lower() == "cases"), [data])
    if not isinstance(data, list):
        raise InputError(f'{path}: expected a list like [{{"heads": 24, "seq": 4096, "head_dim": 128}}]')
    for number, entry in enumerate(data, 1):
        if not isinstance(entry, dict):
            raise InputError(f"{path}, case {number}: expected an object with heads, seq and head_dim")
        yield f"case {number}", [_column_name(key) for key in entry], list(entry.values())


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            names = [
                _column_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if "heads" in names and len(names) > 2:
                return index, separator, names
    raise InputError(f"{path}: no header line found. Start with: batch,heads,seq,head_dim,dtype,label")


def _csv_records(text: str, path: Path) -> Iterator[_Record]:
    lines = io.StringIO(text, newline=None).readlines()
    start, separator, names = _find_header(lines, path)
    try:
        _check_columns(names)
    except InputError as error:
        raise InputError(f"{path}, line {start + 1}: {error}") from None
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    for cells in reader:
        is_blank, is_header = not "".join(cells).strip(), [_column_name(cell) for cell in cells] == names
        if is_blank or is_header or (cells[0].startswith("#") and not "".join(cells[1:]).strip()):
            continue
        where = f"line {start + 1 + reader.line_num}"
        if any("\n" in cell and cell.count(separator) >= len(names) - 1 for cell in cells):
            raise InputError(f"{path}, {where}: a quote that opens above swallows whole lines; close it")
        yield where, names, list(cells)


def read_case_file(path: Path) -> list[Case]:
    text = read_text_file(path, CASE_FILE_LIMIT_MIB)
    is_json = path.suffix.lower() == ".json" or re.match(r"\s*(\{|\[\s*[{\]])", text)
    cases: list[Case] = []
    try:
        for where, names, values in (_json_records if is_json else _csv_records)(text, path):
            if len(cases) == MAX_CASES:
                raise InputError(f"{path}: more than the limit of {MAX_CASES} cases. Split the file.")
            try:
                cases.append(_case_from_record(names, values))
            except InputError as error:
                raise InputError(f"{path}, {where}: {error}") from None
    except csv.Error as error:
        raise InputError(f"{path}: not readable as CSV ({error}). Save it as CSV UTF-8.") from None
    if not cases:
        raise InputError(f"{path}: holds no cases. Add one, with at least heads, seq and head_dim.")
    return cases
