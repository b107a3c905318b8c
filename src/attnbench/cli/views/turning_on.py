"""The steps that turn a recommended setting on."""

import dataclasses

from ...advice.record import Advice, has_own_kernels
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.record import Node, Package, Switch
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.notes import Note, Step, noted

_FLAG_STEPS: dict[Edition, tuple[Step, ...]] = {
    "portable": ("flag_portable",),
    "desktop": ("flag_desktop",),
    "old desktop": ("flag_old_desktop",),
    "manual": ("flag_manual",),
    "unknown": ("flag_portable", "flag_desktop", "flag_manual"),
}


def _node_text(node: Node) -> str:
    owner = f"from the {node.pack} pack" if node.pack else "built into ComfyUI"
    return f'the node "{node.name}" ({owner}) after the model\'s loader, with {node.setting}'


def _first_install(package: Package, is_installed: bool) -> list[Note]:
    return [] if package.comes_with_comfyui or is_installed else [noted("install", package.name)]


def node_steps(advice: Advice, is_installed: bool) -> list[Note]:
    if advice.with_node is None:
        return []
    steps = _first_install(BACKENDS[advice.with_node.backend].package, is_installed)
    return steps if advice.has_auto_node else [*steps, noted("add_auto_node")]


def _best_switch(advice: Advice) -> tuple[Package, Switch] | None:
    """Find the switch of the best setting without our node. Its own node is left out where that does nothing."""
    key = advice.best.backend if advice.best else ""
    if key not in BACKENDS or key not in advice.offered or advice.keeps_default:
        return None
    switch = advice.offered[key].switch
    if not all(case.patchable for case in advice.generation.cases):
        switch = dataclasses.replace(switch, node=None)
    return BACKENDS[key].package, switch


def _switch_steps(switch: Switch, advice: Advice, edition: Edition) -> list[Note]:
    node, decider = switch.node, advice.generation.decider
    if decider and decider.menu and advice.best:
        labels = " and ".join(one.label for one in advice.generation.kernel_nodes if one.type == decider.type)
        widget = decider.menu.widget or "the attention widget"
        return [noted("set_widget", labels, widget, decider.value, advice.best.setting.value)]
    if node and (has_own_kernels(advice.generation, advice.comfyui) or not switch.flag):
        return [noted("add_node", _node_text(node))]
    launcher = "run_amd_gpu.bat" if advice.result.env.card.kind == "hip" else "run_nvidia_gpu.bat"
    as_keys = ", ".join(f'"{word.removeprefix("--")}": ""' for word in switch.flag.split())
    steps = [noted("add_node_or_flag", _node_text(node))] if node and not node.pack else []
    return steps + [noted(step, switch.flag, launcher, as_keys) for step in _FLAG_STEPS[edition]]


def setting_steps(advice: Advice, is_installed: bool, edition: Edition) -> list[Note]:
    """Turn on the best setting without our node. `is_installed` says that it was measured with this Python."""
    if not (best := _best_switch(advice)):
        return []
    package, switch = best
    return _first_install(package, is_installed) + _switch_steps(switch, advice, edition)


def ignored_flag_notes(advice: Advice) -> list[Note]:
    """A checkpoint whose header was not read may name its own kernel."""
    is_unread = advice.comfyui.checkpoints_may_choose and advice.generation.checkpoint_kernels is None
    _, switch = _best_switch(advice) or (None, None)
    if not (switch and switch.flag and is_unread):
        return []
    remedy = noted("node_beats_checkpoint", _node_text(switch.node)) if switch.node else ""
    return [noted("checkpoint_may_ignore", remedy)]


def all_steps(advice: Advice, is_installed: bool) -> list[Note]:
    """Turn on the node or the setting, in each launcher unless the user's own is known."""
    steps = node_steps(advice, is_installed)
    if best := _best_switch(advice):
        package, switch = best
        state: Step = "is_installed" if is_installed else "install_from"
        steps += [noted("or_without_node")] if advice.with_node else []
        steps.append(noted("comes_with_comfyui" if package.comes_with_comfyui else state, package.name, package.source))
        steps += _switch_steps(switch, advice, advice.comfyui.edition)
    return steps + ignored_flag_notes(advice)
