"""The settings that a node's own widget offers, where that node chooses the kernel and no flag does."""

from ..catalogue.comfyui.routing import Defaults, Setting
from ..catalogue.comfyui.widgets import COMFYUI_DEFAULT, COMFYUI_SDPA, KernelNode
from ..catalogue.kernels.record import Node, Switch
from ..catalogue.kernels.registry import BACKENDS


def keys_behind(node: KernelNode, value: str | None, defaults: Defaults) -> list[str]:
    comfyuis = {COMFYUI_DEFAULT: defaults.kernel, COMFYUI_SDPA: defaults.sdpa}
    return [comfyuis.get(key, key) for key in node.menu.kernels.get(value or "", "").split()] if node.menu else []


def _widget_node(node: KernelNode, value: str) -> Node:
    return Node(node.type, f"{(node.menu and node.menu.widget) or 'attention'} = {value}")


def present_setting(node: KernelNode) -> Setting:
    return Setting("switch", Switch(node=_widget_node(node, node.value or "as it is")), node.value or "")


def widget_settings(node: KernelNode, defaults: Defaults) -> dict[str, Setting]:
    """The simplest value comes first. A kernel that several values run gets the present one, or else the first."""
    assert node.menu
    settings: dict[str, Setting] = {}
    for value in filter(None, (node.value, *node.menu.kernels)):
        for key in keys_behind(node, value, defaults):
            usual = BACKENDS[key].switch if node.menu.is_override else None
            switch = Switch(node=_widget_node(node, value), low_precision=bool(usual and usual.low_precision))
            settings.setdefault(key, Setting("switch", switch, value))
    return settings
