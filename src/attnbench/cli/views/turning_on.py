"""How to turn a recommended setting on."""

import dataclasses

from ...advice.chooser import Advice, has_own_kernels
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.record import Node, Package, Switch
from ...catalogue.kernels.registry import BACKENDS
from .wording import AUTO_TITLE, keeps_default

_FLAG_PLACES: dict[Edition, str] = {
    "portable": "Portable: open {bat} in Notepad, add {flag} to the end of the line with main.py, and restart.",
    "desktop": "Desktop: add {flag} under Manage > Startup Args, and restart.",
    "old desktop": 'Desktop: close it; add {keys} to "Comfy.Server.LaunchArgs" in user/default/comfy.settings.json.',
    "manual": "Command line: python main.py {flag}",
}


def _node_text(node: Node) -> str:
    owner = f"from the {node.pack} pack" if node.pack else "built into ComfyUI"
    return f'the node "{node.name}" ({owner}) after the model\'s loader, with {node.setting}'


def _flag_places(flag: str, advice: Advice, edition: Edition) -> list[str]:
    editions: tuple[Edition, ...] = ("portable", "desktop", "manual") if edition == "unknown" else (edition,)
    bat = "run_amd_gpu.bat" if advice.result.env.card.kind == "hip" else "run_nvidia_gpu.bat"
    keys = ", ".join(f'"{word.removeprefix("--")}": ""' for word in flag.split())
    return [_FLAG_PLACES[one].format(flag=flag, bat=bat, keys=keys) for one in editions]


def _first_install(package: Package, is_installed: bool) -> list[str]:
    if package.comes_with_comfyui or is_installed:
        return []
    return [f"First install {package.name} with ComfyUI's Python: attnbench's doctor says how."]


def has_auto_node(advice: Advice) -> bool:
    nodes = advice.generation.kernel_nodes
    return bool(nodes) and all(node.startswith("AttentionAuto ") for node in nodes)


def node_steps(advice: Advice, is_installed: bool) -> list[str]:
    if advice.with_node is None:
        return []
    steps = _first_install(BACKENDS[advice.with_node.backend].package, is_installed)
    if not has_auto_node(advice):
        steps.append(
            f"Copy the attnbench script into ComfyUI/custom_nodes, restart ComfyUI, and put the node {AUTO_TITLE} "
            "between the model and the sampler."
        )
    return steps


def _best_switch(advice: Advice) -> tuple[Package, Switch] | None:
    """Of the best setting without our node, if there is one to turn on. Its node is left out where it does nothing."""
    key = advice.best.backend if advice.best else ""
    if key not in BACKENDS or key not in advice.switches or keeps_default(advice):
        return None
    switch = advice.switches[key]
    if not all(case.patchable for case in advice.generation.cases):
        switch = dataclasses.replace(switch, node=None)
    return BACKENDS[key].package, switch


def _switch_steps(switch: Switch, advice: Advice, edition: Edition) -> list[str]:
    node, lines = switch.node, []
    if node and (has_own_kernels(advice.generation, advice.comfyui) or not switch.flag):
        return [f"Add {_node_text(node)}."]
    if node and not node.pack:
        lines.append(f"Simplest, with no restart: add {_node_text(node)}. Or use the flag:")
    return lines + _flag_places(switch.flag, advice, edition)


def setting_steps(advice: Advice, is_installed: bool, edition: Edition) -> list[str]:
    """For the best setting without our node. `is_installed` says that it was measured with this Python."""
    if not (best := _best_switch(advice)):
        return []
    package, switch = best
    return _first_install(package, is_installed) + _switch_steps(switch, advice, edition)


def lead_steps(advice: Advice, is_installed: bool, edition: Edition) -> list[str]:
    return node_steps(advice, is_installed) if advice.with_node else setting_steps(advice, is_installed, edition)


def ignored_flag_sentence(advice: Advice) -> str:
    """Where a checkpoint's header was not read."""
    is_unread = advice.comfyui.checkpoints_may_choose and advice.generation.checkpoint_kernels is None
    _, switch = _best_switch(advice) or (None, None)
    if not (switch and switch.flag and is_unread):
        return ""
    remedy = f" For those, add {_node_text(switch.node)}." if switch.node else ""
    return f"Some checkpoints, such as certain int8 files, name their own kernel and ignore the flag.{remedy}"


def _package_sentence(package: Package, is_installed: bool) -> str:
    if package.comes_with_comfyui:
        return f"{package.name} comes with ComfyUI."
    if is_installed:
        return f"{package.name} is installed."
    return f"First install {package.name} with ComfyUI's Python: {package.source}."


def all_steps(advice: Advice, is_installed: bool) -> list[str]:
    """For the node and the setting, and for each launcher unless the user's own is known."""
    steps = node_steps(advice, is_installed)
    if best := _best_switch(advice):
        package, switch = best
        steps += ["Or, without the node:"] if advice.with_node else []
        steps += [_package_sentence(package, is_installed), *_switch_steps(switch, advice, advice.comfyui.edition)]
    return list(filter(None, [*steps, ignored_flag_sentence(advice)]))
