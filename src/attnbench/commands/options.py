"""What the commands make of their shared options."""

import argparse
from collections.abc import Callable
from typing import TextIO

from ..backends.record import DEFAULT_PRECISION
from ..errors import InputError
from ..identity import VERSION
from ..measure.messages import Setup
from ..policy.installation import choose_comfyui, comfy_python, which_python_to_use
from ..run.sensors import unused_card_notice
from ..run.supervisor import Supervisor
from ..views.console import say, wrapped
from ..views.run_summary import backend_lines, environment_lines
from ..views.wording import comfyui_text, unmeasured_gpu_text


def setup_from(args: argparse.Namespace) -> Setup:
    if not args.kernel:
        refuse_options(args, "precision", "--precision is for your own --kernel; each built-in kernel has its own")
    comfyui, kernels = choose_comfyui(args.comfyui), tuple(args.kernel)
    return Setup(comfyui, args.device, kernels, args.max_vram, args.timeout, args.precision or DEFAULT_PRECISION)


def refuse_options(args: argparse.Namespace, names: str, reason: str) -> None:
    """An option that would have no effect is an error. `names` has spaces between them."""
    given = [f"--{name}" for name in names.split() if getattr(args, name.replace("-", "_")) not in (None, [])]
    if given:
        raise InputError(f"{reason}. Drop {', '.join(given)}.")


def system_notices(supervisor: Supervisor, written: Callable[[str], str] = str) -> list[str]:
    env, notices = supervisor.env, []
    if maker := env.get("unmeasured_gpu"):
        notices.append(unmeasured_gpu_text(maker))
    elif env["device"] == "cpu" and supervisor.setup.device is None:
        notices.append(unused_card_notice(env["torch"], env["cuda_rt"]) or "No GPU was found.")
    if comfy_python():
        notices.append(f"This Python is not ComfyUI's, so it may have other kernels. {which_python_to_use(written)}")
    if supervisor.monitor.was_busy_at_start:
        notices.append(
            f"Another program is using the card ({supervisor.monitor.idle_load:.0f}% load). Close it for true times."
        )
    return notices


def show_system(supervisor: Supervisor, stream: TextIO) -> None:
    notices = system_notices(supervisor)
    if supervisor.env["device"] == "cpu":
        notices.append("This run measures the CPU. Its times say nothing about any graphics card.")
    comfyui = f"  For     {comfyui_text(supervisor.setup.comfyui)}"
    lines = [f"attnbench {VERSION}", *environment_lines(supervisor.env), comfyui, "", "Kernels"]
    lines += [*backend_lines(supervisor.states, supervisor.sources), ""]
    if notices:
        lines += [*(line for notice in notices for line in wrapped(f"Note: {notice}")), ""]
    say(lines, stream)
