"""A console log as events. A traceback with its banner, its chain and its repeats is one event."""

import re
from dataclasses import dataclass, field
from typing import Literal

from ..explain import Stopped
from ..suspects import any_suspects
from .text import plain_log

_MOST_MESSAGE_LINES = 60
_MOST_FRAME_LINES = 40
_MOST_KEPT = 5000
_ZEROS = str.maketrans("123456789", "000000000")
_NUMBER = re.compile(r"\d+")

_LINE = re.compile(r"[^\r\n]{6,4000}")
_PREFIX = re.compile(
    r"(?:\[?20\d\d-\d\d-\d\d[ T][\d:.,]{5,18}Z?\]?(?: -| \|)? ?|\[?\d\d:\d\d:[\d.]{2,9}\]? ?|> "
    r"|[\w.-]{1,40}-\d +\| ?|\w{3} [ \d]\d [\d:]{8} \S{1,60} \S{1,60}\[\d+\]: ?"  # Docker, and systemd
    r"|\[[\w -]{1,30}/STD(?:ERR|OUT)\] ?"  # SwarmUI
    r"|\[(?i:info|debug|warn|warning|error|critical)\] ?|(?:INFO|WARNING|ERROR):root:){0,6}"
)
_EXCEPTION = (
    r"(?:\w+\.)*\w*(?:Error|Exception|Interrupt)(?:\w*: |:?$)"
    r"|(?:[a-z_]\w*\.){2,}[A-Z]\w+: "  # such as torch._dynamo.exc.BackendCompilerFailed
)
# The window that ComfyUI shows for an error holds a node's name, and then the bare message.
_ERROR_WINDOW = re.compile(r"\A\s*[^\s:=]{3,80}[\r\n]+(?=[^\r\n]{6,400}\s{0,40}\Z)")
_CRASH_FRAME = re.compile(r'", line \d+ in ')  # Python lists a crash's stack from the inside out
_SAMPLING_FRAME = re.compile(r'(?:samplers?|sampling|model_base)\.py"|[\\/]ldm[\\/]|, in (?:\w*sampl|predict_)')
_IN_A_PROMPT = re.compile(r'\bexecution\.py", line \d+, in (?!<module>)')
_EXCEPTION_NAME = re.compile(r"^[\w.]+: ")
_ROLE = re.compile(
    r'(?P<frame>File "[^"]*", line \d)'
    r"|(?P<ignored>(?:frame )?#\d+:? |[\^~]+$|\.\.\.<\d|Extension modules: )"
    r"|(?P<traceback>Traceback \(most recent)"
    r"|(?P<chain>During handling of the above|The above exception was)"
    r"|(?P<type>(?:- )?\**Exception Type:\** *)"
    r"|(?P<banner>!!! Exception during processing ?!!! *|(?:- )?\**Exception Message:\** *"
    r"|Error occurred when executing \w+: *|(?=Failed to validate prompt))"
    r"|(?P<node_import>Cannot import .{1,400}? module for custom nodes: *)"
    rf"|(?P<fallback>{any_suspects(lambda suspect: suspect.fallback_line)}"
    r"|Attention backend '.{1,60}' is unavailable)"
    rf"|(?P<default>Using (?:{any_suspects(lambda suspect: re.escape(suspect.start_word))} [aA]ttention\.?$"
    r"|(?:xformers|pytorch) cross attention|(?:split|sub quadratic) optimization for))"
    rf"|(?P<node>{any_suspects(lambda suspect: suspect.node_line)})"
    r"|(?P<prompt>got prompt)"
    r"|(?P<done>Prompt executed in)"
    r"|(?P<running>Starting server|To see the GUI|Import times for|[\d.]+ seconds\b|## (?!Stack))"
    rf"|(?P<exception>(?={_EXCEPTION}))"
)
# These two read a line in lower case.
_SOUNDS_BAD = re.compile(
    r"error|exception|fa(?:il|ult|tal)|killed|is lost|can(?:'t|not) (?:load|find|import)|no module n"
    r"|must be installed|is unavailable"
    r"|invalid value|not compatible|out of memory|core dumped|no matching dist|attention instead|exit(?:ed with)? code"
    r"|f[ae]ll(?:s|ing)?[ -]?back|disabling it"
)
_NOTICE = re.compile(
    r"found comfy_kitchen backend|matching triton is not|error caught was|might be asynchronously|enable device-side"
    r"|search for `|retrying with tiled|trying again|trying slower|got an oom|oomed|memory_summary|num_ooms"
    r"|cuda ooms|not compiled with (?:flash|memory)|failed to find (?:msvc|windows sdk|cuda)"
)
_GIVES_WAY = re.compile(r"(?:attention|attn|\bsage|sparse).{0,200}f[ae]ll(?:s|ing)?[ -]?back(?:$| to|[:.,])")
_HANDLED = "disabling it"

# A loose line only sounds bad, and counts if a rule knows it. A logged one has the level ERROR.
# A fall-back is ComfyUI's, for one call; a node that gives way says so in its own words. A probe may fail.
Gravity = Literal["loose", "logged", "error", "stopped", "fallback", "gave way", "probe"]


@dataclass(slots=True)
class LogEvent:
    gravity: Gravity
    heads: list[str] = field(default_factory=list)  # the first line of each message
    details: list[str] = field(default_factory=list)
    frames: list[str] = field(default_factory=list)  # the outermost, then the inner ones with their source lines
    pack: str = ""  # the custom node pack that failed to import
    count: int = 1
    position: int = 0  # this is where it last occurred
    prompt: int = 0  # the number of the prompt that it was in then
    default_line: str = ""  # ComfyUI named its attention with this line, when it started
    was_outlived: bool = False  # ComfyUI went on starting
    has_traceback_line: bool = False  # its stack is then whole from the start
    was_sampling: bool = False  # any of its frames may say so, kept or not

    @property
    def what_it_stopped(self) -> Stopped | None:
        if self.gravity == "stopped":
            return "prompt"
        is_at_start = self.frames and re.search(r'main\.py", line \d+, in <module>', self.frames[0])
        return "start" if is_at_start and not self.was_outlived else None

    @property
    def is_unavailable_choice(self) -> bool:
        """Whether ComfyUI's own node asked for an attention that is not there."""
        return self.gravity == "fallback" and "' is unavailable" in self.heads[0]


@dataclass
class ParsedLog:
    text: str
    events: list[LogEvent]
    default_line: str  # ComfyUI named its attention with this line, at its last start
    node_line: str  # the last node that set a kernel after that


def _normalised(log: str) -> str:
    text = plain_log(log)
    window = _ERROR_WINDOW.match(text)
    is_bare_message = window and not _ROLE.match(text, window.end())
    return f"Exception Message: {text[window.end() :]}" if window and is_bare_message else text


def _gravity_of(lower: str, is_error_level: bool) -> Gravity:
    if "pytorch attention instead" in lower:
        return "fallback"
    if _HANDLED in lower:
        return "probe"
    return "gave way" if _GIVES_WAY.search(lower) else "logged" if is_error_level else "loose"


class _EventReader:
    def __init__(self) -> None:
        self.events: dict[tuple[bool, str], LogEvent] = {}
        self.default_line = self.node_line = ""
        self._open: LogEvent | None = None
        self._last: LogEvent | None = None  # it is None once ComfyUI has gone on
        self._previous = self._type_name = ""  # the role of the last line; the report's "Exception Type"
        self._expects_more = self._is_notice = self._in_prompt = False
        self._at_start: list[LogEvent] = []
        self._position = self._prompt = 0

    @property
    def is_idle(self) -> bool:
        return self._open is None and not self._previous

    def close(self) -> None:
        event, self._open = self._open, None
        if event is None or self._is_notice or not (event.heads or event.frames):
            return
        if event.gravity == "error" and any(map(_IN_A_PROMPT.search, event.frames)):
            event.gravity = "stopped"  # its banner was not pasted
        last, self._last = self._last, event
        if not event.heads and last and last.gravity in ("loose", "error") and not last.frames:
            # An error's window has the message first, and then its stack.
            last.frames, last.was_sampling, last.gravity = event.frames, event.was_sampling, event.gravity
            return
        if not event.heads:
            event.heads, event.details = [""], []
        elif not event.heads[0] and event.details:  # its banner stands on a line of its own
            event.heads[0] = event.details.pop(0)
        is_fallback = event.gravity == "fallback"
        message = event.heads[0 if is_fallback else -1]
        message = _NUMBER.sub("", _EXCEPTION_NAME.sub("", message, 1)[:200])
        if len(self.events) >= _MOST_KEPT and event.gravity != "stopped" and (is_fallback, message) not in self.events:
            return
        first = self.events.setdefault((is_fallback, message), event)
        self._position += 1
        first.position = event.position = self._position
        first.prompt = event.prompt = self._prompt
        first.default_line = event.default_line = self.default_line
        if first is not event:
            first.count += 1
            if event.gravity == "stopped" or (first.gravity in ("loose", "logged") and event.gravity == "error"):
                if not event.frames:
                    event.frames, event.was_sampling = first.frames, first.was_sampling
                self.events[is_fallback, message] = event
        elif not self._in_prompt and event.gravity not in ("stopped", "fallback"):
            self._at_start.append(event)

    def _begin(self, gravity: Gravity, head: str | None = None) -> LogEvent:
        self.close()
        self._is_notice = self._previous == "notice" and head is None  # xformers prints a traceback with its notice
        self._open = LogEvent(gravity, [] if head is None else [head])
        return self._open

    def _awaits_traceback(self) -> bool:
        return self._open is not None and self._open.gravity == "stopped" and not self._open.frames

    def _add_frame_line(self, line: str) -> None:
        assert self._open
        frames = self._open.frames
        frames.insert(0 if _CRASH_FRAME.search(line) else len(frames), line)
        del frames[1:-_MOST_FRAME_LINES]
        self._open.was_sampling |= line.startswith("File") and _SAMPLING_FRAME.search(line) is not None

    def _note_progress(self, role: str, line: str) -> None:
        self.close()
        self._last = None
        if role == "default":
            self.default_line, self.node_line, self._in_prompt = line, "", False
        elif role == "node":
            self.node_line = line
        elif role == "prompt":
            self._in_prompt, self._prompt = True, self._prompt + 1
        elif role == "done":  # the log began inside a prompt
            self._in_prompt, self._at_start = True, []
        while self._at_start and not line.startswith("##"):
            self._at_start.pop().was_outlived = True

    def _read_other(self, line: str, is_indented: bool, is_error_level: bool) -> str:
        """A line of no fixed form. Returns its role."""
        event = self._open
        has_source = event and event.frames and not _CRASH_FRAME.search(event.frames[0])
        if has_source and (self._previous == "frame" or (self._previous == "source" and is_indented)):
            self._add_frame_line(line)
            return "source"
        lower = line.lower()
        sounds_bad = is_error_level or _SOUNDS_BAD.search(lower)
        if (sounds_bad or "triton is not" in lower) and _NOTICE.search(lower):
            return "notice" if "triton is not" in lower else ""
        last = event.heads[-1] if event and event.gravity == "fallback" else ""
        is_unfinished = last.startswith("Error running") and "pytorch attention" not in last
        if event and is_unfinished and len(event.details) < _MOST_MESSAGE_LINES:
            (event.heads if "pytorch attention" in lower else event.details).append(line)
        elif sounds_bad and not (self._awaits_traceback() or self._expects_more):
            self._begin(_gravity_of(lower, is_error_level), line)
        elif event and len(event.details) < _MOST_MESSAGE_LINES:
            event.details.append(line)
        else:
            self.close()
        return ""

    def read(self, raw: str) -> None:
        prefix = _PREFIX.match(raw)
        assert prefix
        body = raw[prefix.end() :]
        line = body.strip()
        if not line:
            return
        found = _ROLE.match(line)
        role, rest = (str(found.lastgroup), line[found.end() :]) if found else ("", line)
        event, in_frames = self._open, self._previous in ("frame", "source", "traceback")
        if not found:
            role = self._read_other(line, body[0] in " \t", "ERROR" in prefix[0])
        elif role == "ignored":
            return
        elif role in ("frame", "traceback"):
            follows_crash = event and event.gravity == "loose" and role == "frame"
            goes_on = (in_frames and role == "frame") or self._previous == "chain" or self._expects_more
            if not (event and (goes_on or follows_crash or self._awaits_traceback())):
                self._begin("error")
            if role == "frame":
                self._add_frame_line(line)
            elif self._open:
                self._open.has_traceback_line = True
        elif role == "exception":
            if event and (in_frames or self._expects_more or self._awaits_traceback()):
                event.heads = [*event.heads[:8], line]
            else:
                self._begin("error", line)
        elif role == "type":
            self._type_name = f"{rest}: "
        elif role == "banner":
            self._begin("stopped", self._type_name + rest)
            self._type_name = ""
        elif role == "node_import":
            pack = re.split(r"[\\/]", line[: line.index(" module for custom")])[-1]
            (event if event and event.frames else self._begin("error", rest)).pack = pack
        elif role == "fallback":
            self._begin("fallback", line)
        elif role != "chain":
            self._note_progress(role, line)
        self._previous, self._expects_more = role, line.endswith(("raised:", "user code:"))


def parse_log(log: str) -> ParsedLog:
    text, reader = _normalised(log), _EventReader()
    dull: set[str] = set()  # most of a long log is lines that differ only in their numbers
    for line in _LINE.finditer(text.translate(_ZEROS)):
        was_idle = reader.is_idle
        if not (was_idle and line[0] in dull):
            reader.read(text[line.start() : line.end()])
            if was_idle and reader.is_idle:
                dull.add(line[0])
    reader.close()
    return ParsedLog(text, list(reader.events.values()), reader.default_line, reader.node_line)
