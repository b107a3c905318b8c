"""A log without what a console, a launcher or a paste added to it."""

import re

# A pasted log may have lost the escape character of its colours.
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\u2190?\[[0-9;]{1,12}m")
_PROGRESS_BAR = re.compile(r"%\|[^|\n]{0,400}\|[^\[\n]{0,40}\[[^\]\n]{0,80}\]")
_REPORT_STAMP = re.compile(r"20\d\d-\d\d-\d\dT[\d:.]{8,15} - ?")  # ComfyUI's error report has them inside lines too
_LOST_LINE_BREAK = re.compile(r" (?=\[ERROR\] (?:!!!|Traceback))")
# Windows PowerShell 5 dresses a program's first line on the error stream as an error of its own, in any language.
_POWERSHELL_MARK = "+ FullyQualifiedErrorId"
_POWERSHELL_BLOCK = re.compile(r"^[^\n]{0,300}\n(?:\+ .*\n){1,3} +\+ CategoryInfo(?:.*\n){1,6}? +\+ FullyQ.*\n?", re.M)
_POWERSHELL_PREFIX = re.compile(r"^\S{1,200} : ", re.M)
_STARTS_A_LINE = re.compile(
    r"[\s\[`]|Traceback|[\w.]+(?:Error|Exception)\b|Using |got prompt|Prompt exec|!!!|Error r|$"
)
_CONSOLE_WIDTHS = (79, 80, 119, 120)


def _unwrapped(lines: list[str]) -> list[str]:
    """PowerShell breaks lines at the console's width: between words if it can."""
    width, joined, last = max(map(len, lines)), [lines[0]], lines[0]
    for line in lines[1:]:
        is_cut = len(last) == width and width in _CONSOLE_WIDTHS
        had_no_room = width >= _CONSOLE_WIDTHS[0] and len(last) + len(line.partition(" ")[0]) >= width
        if (had_no_room and not _STARTS_A_LINE.match(line)) or (is_cut and re.match(r" [^ ]", line)):
            joined[-1] += line if is_cut or last.endswith((" ", "-")) else f" {line}"
        else:
            joined.append(line)
        last = line
    return joined


def _without_powershell(text: str) -> str:
    lines = _POWERSHELL_BLOCK.sub("", text.replace("\r\n", "\n")).split("\n")
    return _POWERSHELL_PREFIX.sub("", "\n".join(_unwrapped(lines)))


def plain_log(log: str) -> str:
    text = _COLOURS.sub("", log).replace("\xa0", " ").replace("\u2018", "'").replace("\u2019", "'")
    if _POWERSHELL_MARK in text:
        text = _without_powershell(text)
    return _REPORT_STAMP.sub("\n", _PROGRESS_BAR.sub("\n", _LOST_LINE_BREAK.sub("\n", text)))
