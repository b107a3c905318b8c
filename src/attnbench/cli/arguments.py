"""From arguments to a command."""

import argparse
import contextlib
import math
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, get_args

from ..base.errors import CannotMeasureError, InputError, OutputError, unknown_name
from ..base.identity import STANDALONE, VERSION
from ..base.shell import typed_arguments
from ..base.text import one_line, os_reason
from ..catalogue.case import DTYPE_BYTES
from ..catalogue.kernels.record import Precision
from ..catalogue.models.registry import model_named
from ..catalogue.suites import SUITES
from ..measure.process.worker import worker_main
from .commands.advise import advise_command
from .commands.doctor import doctor_command
from .commands.run import run_command
from .commands.saved import check_command, compare_command, report_command, share_command
from .commands.shapes import shapes_command
from .views.console import prepare_streams, say

_COMMANDS = {
    "run": (run_command, "measure, and write <gpu>-<vram>.json (the default)"),
    "doctor": (doctor_command, "which kernels work here, why the others do not, and the remedy"),
    "shapes": (shapes_command, "list the models, or the attention calls of a model or a workflow"),
    "advise": (advise_command, "which setting to use for a workflow or a model, and what it saves"),
    "share": (share_command, "a result as a short block of Markdown, to paste in a forum or an issue"),
    "compare": (compare_command, "cards or runs side by side; the first is the reference"),
    "report": (report_command, "one offline page with charts"),
    "check": (check_command, "is this result file valid and fit to share?"),
}
_BACKENDS_HELP = "only these, on every row; all: every kernel, even far behind; classic: the old tool's"


def _whole_from(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= 10**7:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to 10000000")

    return parse


def _decimal(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)) and 0 <= float(text) <= 1e7:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 10000000, such as 3.5")


def _above_zero(text: str) -> float:
    if not _decimal(text):
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)


def _name_list(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names:
        raise argparse.ArgumentTypeError("give names with commas between them")
    return names


def _model_list(text: str) -> list[str]:
    """Spaces part names only where each word is one, since "Wan 2.2" is a single name."""
    names = []
    for part in filter(None, map(str.strip, text.split(","))):
        is_list = not model_named(part) and all(map(model_named, part.split()))
        names += part.split() if is_list else [part]
    return names or _name_list("")


def _device_name(text: str) -> str:
    name = text.strip().lower().removeprefix("cuda:")
    if name != "cpu" and not (name.isascii() and name.isdigit() and len(name) < 5):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor a GPU's number, such as 0")
    return name


def _precision(text: str) -> str:
    name = text.lower().replace("-", "").replace("bit", "-bit")
    if name not in get_args(Precision):
        raise argparse.ArgumentTypeError(f"{text!r} is not exact, 8bit or 4bit")
    return name


class _OneFile(argparse.Action):
    """A second file must not silently take the place of the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{option} takes one file, and was given twice. Run the command once for each.")
        setattr(namespace, self.dest, value)


def _add_comfyui_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--comfyui", metavar="FOLDER|VERSION", help=f"the ComfyUI to answer for; default: {default}")


def _add_dtype_option(parser: argparse.ArgumentParser, scope: str = "") -> None:
    about = f"{scope}default: what ComfyUI picks for that model on this card"
    parser.add_argument("--dtype", choices=list(DTYPE_BYTES), type=str.lower, help=about)


def _add_device_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backends", type=_name_list, action="extend", metavar="A,B", help=_BACKENDS_HELP)
    add("--kernel", action="append", default=[], metavar="NAME=MODULE:FUNCTION", help="add your own f(q, k, v) -> out")
    add("--precision", type=_precision, metavar="exact|8bit|4bit", help="the limits for --kernel (default: 8bit)")
    add("--device", type=_device_name, metavar="cpu|N", help="default: the first GPU, else the CPU")
    add("--timeout", type=_above_zero, metavar="S", help="the longest that one call, or a kernel's import, may take")
    add("--max-vram", type=_above_zero, metavar="GIB", help="act as a card with this much memory")
    _add_comfyui_option(parser, "the one on this machine, else the newest known")


def _add_measuring_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--warmup", type=_whole_from(0), metavar="N", help="untimed calls before each cell's samples")
    add("--iters", type=_whole_from(1), metavar="N", help="samples for each cell (default: until it is steady)")
    add("--replay", action="append", default=[], metavar="FILE", help="a capture from ComfyUI, or the old logger's log")
    add("--out", metavar="PATH", help="a file or a folder; a taken name gets a numbered sibling")
    add("--verbose", action="store_true", help="also show every kernel and launcher, and how the answer was worked out")
    _add_device_options(parser)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", type=_model_list, action="extend", metavar="A,B", help="only these models' rows")
    add("--shape", action="append", default=[], metavar="BxHxSxD[:fp16|bf16]", help="this shape instead of the table")
    add("--suite", metavar="NAME", help=", ".join(SUITES))
    _add_dtype_option(parser, "for --suite comfyui; ")
    add("--cases", action=_OneFile, metavar="FILE", help="a CSV or JSON file of cases")
    _add_measuring_options(parser)
    add("--seed", type=_whole_from(0), metavar="N", help="for the random inputs (default: 0)")
    add("--backward", action="store_true", help="time and check forward and backward together")
    add("--profile-once", action="store_true", help="one call a cell in an NVTX range, for a profiler")
    add("--resume", action="store_true", help="go on with the unfinished file")
    add("--dry-run", action="store_true", help="print the plan and the predicted memory; time nothing")


def _add_workload_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", nargs="?", metavar="FILE|MODEL", help="a workflow, a PNG that ComfyUI saved, or an id from `shapes`")
    add("--model", metavar="NAME", help="a workflow's model, where its file's name does not tell")
    add("--input-size", metavar="WxH", help="of a workflow's input picture or video")
    add("--size", metavar="WxH")
    add("--frames", type=_whole_from(1), metavar="N")
    add("--seconds", type=_above_zero, metavar="S", help="of audio")
    add("--batch", type=_whole_from(1), metavar="N", help="pictures or videos in one run")
    add("--refs", type=_whole_from(0), metavar="N", help="reference images, or a video's keyframes")
    add("--text-tokens", type=_whole_from(1), metavar="T")
    _add_dtype_option(parser)
    add("--json", action="store_true")


def _add_advise_options(parser: argparse.ArgumentParser) -> None:
    _add_workload_options(parser)
    add = parser.add_argument
    add("--steps", type=_whole_from(1), metavar="N")
    add("--cfg", type=_decimal, metavar="X", help="any value but 1 doubles the work")
    add("--step-seconds", type=_above_zero, metavar="S", help="the s/it that ComfyUI shows with no flag")
    add("--dry-run", action="store_true", help="print what is read from a workflow; measure nothing")
    add(
        "--from",
        action=_OneFile,
        dest="source",
        metavar="RESULT",
        help="answer from a saved file or a folder; needs no GPU",
    )
    _add_measuring_options(parser)


def build_parser(command: str) -> argparse.ArgumentParser:
    overview = "commands (each has its own --help):\n" + "".join(
        f"  {n:9}{text}\n" for n, (_, text) in _COMMANDS.items()
    )
    parser = argparse.ArgumentParser(
        description="Time attention kernels at real models' shapes, and check their output."
        if command == "run"
        else _COMMANDS[command][1],
        epilog=overview if command == "run" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.prog = (parser.prog if STANDALONE else "attnbench") + (" [run]" if command == "run" else f" {command}")
    add = parser.add_argument
    if command == "run":
        add("--version", action="version", version=f"attnbench {VERSION}")
        _add_run_options(parser)
    elif command == "doctor":
        add("--explain", action=_OneFile, metavar="LOG", help="explain the errors in a ComfyUI console log")
        add("--json", action="store_true")
        _add_device_options(parser)
    elif command == "shapes":
        _add_workload_options(parser)
        _add_comfyui_option(parser, "the one on this machine")
    elif command == "advise":
        _add_advise_options(parser)
    else:
        add("files", nargs="+", metavar="FILE" if command == "share" else "FILE_OR_DIR")
    if command in ("share", "compare", "report"):
        _add_comfyui_option(parser, "each file's own")
    if command == "compare":
        add("--format", choices=("table", "md", "csv", "json"), type=str.lower, default="table")
        add("--cells", action="store_true", help="list every kernel by model, and every cell's verdict")
        add("--gate", action="store_true", help="exit status 1 if a kernel of the first file now fails, or is slower")
    if command == "report":
        add("-o", "--output", "--out", default="report.html", metavar="PAGE.html", help="default: report.html")
    return parser


def _dispatch(arguments: list[str]) -> int:
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "run"
    if command.lower().endswith((".json", ".png")):
        raise InputError("a file needs a command before it: advise for a workflow, or compare for results.")
    if command not in _COMMANDS:
        raise unknown_name("command", command, _COMMANDS)
    return _COMMANDS[command][0](build_parser(command).parse_intermixed_args(arguments))


def _interrupt(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a closing terminal sends it twice
    raise KeyboardInterrupt


def _treat_endings_as_ctrl_c() -> None:
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        with contextlib.suppress(AttributeError, ValueError):  # this system lacks it, or this is not the main thread
            if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # nohup ignores it, and that stays
                signal.signal(getattr(signal, name), _interrupt)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = typed_arguments() if argv is None else list(argv)
    if arguments == ["_worker"]:
        return worker_main()
    _treat_endings_as_ctrl_c()
    try:
        prepare_streams()
        return _dispatch(arguments)
    except (InputError, OutputError, CannotMeasureError) as error:
        say(map(one_line, f"attnbench: {error}".split("\n")), sys.stderr)
        return 1 if isinstance(error, CannotMeasureError) else 2
    except OSError as error:
        say(one_line(f"attnbench: {error.filename or 'the system refused'}: {os_reason(error)}"), sys.stderr)
        return 2
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 130
