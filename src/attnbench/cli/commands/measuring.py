"""What the commands show and do while they measure."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from ...base.identity import VERSION
from ...base.text import JsonDict
from ...base.units import count_text, duration
from ...catalogue.comfyui.installation import comfy_python, which_python_to_use
from ...measure.method import Method
from ...measure.process.forecast import Forecast
from ...measure.process.messages import Disturbed, Finished, Setup
from ...measure.process.runner import cells_to_repeat, second_look_events
from ...measure.process.sensors import ask_nvidia_smi
from ...measure.process.supervisor import Supervisor
from ...measure.process.whole_seconds import cells_for_whole_seconds, whole_second_events, whole_second_method
from ...results.result import Result, Row
from ..views.console import say, wrapped
from ..views.notes import UNMEASURED_GPU
from ..views.progress import Progress
from ..views.run_summary import backend_lines, environment_lines
from ..views.wording import comfyui_text


def settle_doubts(
    result: Result,
    in_doubt: Callable[[], Iterable[tuple[Row, str]]],
    method: Method,
    supervisor: Supervisor,
    stream: TextIO,
) -> Iterator[int]:
    """Yields each row that was measured again. A new time can put another cell in doubt, but none is repeated twice."""
    repeated: set[tuple[int, str]] = set()
    while wanted := cells_to_repeat(result, in_doubt(), repeated, method, supervisor.monitor.was_busy_at_start):
        cells = {(row, key) for row, keys in wanted.items() for key in keys}
        if not stream.isatty():
            say(f"Measuring {count_text(len(cells), 'result')} again, since noise could change an answer.", stream)
        with Progress(Forecast(result, method), wanted, stream) as progress:
            for event in second_look_events(result, wanted, method, supervisor):
                progress.show(event)
        repeated |= cells
        yield from wanted


def time_whole_seconds(result: Result, method: Method, supervisor: Supervisor, stream: TextIO) -> Iterator[int]:
    """Yields a row's number whenever it has changed."""
    wanted, method = cells_for_whole_seconds(result), whole_second_method(method)
    if result.env.is_cpu or supervisor.monitor.was_busy_at_start or not wanted:
        return
    if not supervisor.clock_has_dips(method.budget):
        return
    forecast = Forecast(result, method)
    text = (
        "This card slows down for a moment in each second of full load, which is normal. To count that, "
        f"the quickest kernels now run for a second each: about {duration(forecast.seconds_for(wanted))}."
    )
    say(wrapped(text, "", ""), stream)
    with Progress(forecast, wanted, stream) as progress:
        for event in whole_second_events(result, wanted, method, supervisor):
            if isinstance(event, Finished | Disturbed):
                yield event.row
            progress.show(event)


def new_supervisor(setup: Setup, this_python: JsonDict | None = None) -> Supervisor:
    supervisor = Supervisor(setup, this_python)
    notice = "Still importing {}. It gets {:g} s; --timeout changes that."
    supervisor.on_slow_import = lambda key, limit_s: say(notice.format(key, limit_s), sys.stderr)
    return supervisor


def system_notices(supervisor: Supervisor, written: Callable[[str], str] = str) -> list[str]:
    env, notices = supervisor.env, []
    if maker := env.unmeasured_gpu:
        notices.append(UNMEASURED_GPU.format(maker))
    elif env.is_cpu and supervisor.setup.device is None:
        notices.append(unused_card_notice(env.torch, env.cuda_rt) or "No GPU was found.")
    if comfy_python():
        notices.append(f"This Python is not ComfyUI's, so it may have other kernels. {which_python_to_use(written)}")
    if supervisor.monitor.was_busy_at_start:
        notices.append(
            f"Another program is using the card ({supervisor.monitor.idle_load:.0f}% load). Close it for true times."
        )
    return notices


def show_system(supervisor: Supervisor, stream: TextIO) -> None:
    notices = system_notices(supervisor)
    if supervisor.env.is_cpu:
        notices.append("This run measures the CPU. Its times say nothing about any graphics card.")
    comfyui = f"  For     {comfyui_text(supervisor.setup.comfyui)}"
    lines = [f"attnbench {VERSION}", *environment_lines(supervisor.env), comfyui, "", "Kernels"]
    lines += [*backend_lines(supervisor.states, supervisor.sources), ""]
    if notices:
        lines += [*(line for notice in notices for line in wrapped(f"Note: {notice}")), ""]
    say(lines, stream)


def unused_card_notice(torch_version: str, cuda: str) -> str | None:
    """Say why torch does not use an NVIDIA card, if the machine has one."""
    cards = ask_nvidia_smi("name")
    if not cards:
        return None
    if cuda == "n/a":
        return (
            f"torch {torch_version} is a CPU-only build, but this machine has an {cards[0][0]}. "
            "Use ComfyUI's Python, or install a CUDA build of torch: https://pytorch.org"
        )
    return (
        f"torch {torch_version} cannot use the {cards[0][0]}. Update the NVIDIA driver to one for CUDA {cuda}, "
        "and check that CUDA_VISIBLE_DEVICES does not hide the card."
    )
