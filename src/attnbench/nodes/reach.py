"""The loaders in a prompt whose models have attention code of their own, which our nodes cannot reach."""

from ..base.text import JsonDict
from ..catalogue.comfyui.widgets import MENUS, plain_setting
from ..workflows.graph import graph_from_api


def out_of_reach_lines(prompt: JsonDict) -> list[str]:
    lines = []
    for node in graph_from_api(prompt).values():
        menu = MENUS.get(node.type)
        widget = menu.widget if menu and not menu.is_override else "attention_mode" if "Load" in node.type else ""
        if widget in node.inputs:
            value = plain_setting(node.inputs[widget])
            lines.append(
                f"Attention Auto cannot reach the model of {node.label}, which has attention code of its own. "
                f"Its widget {widget} decides{f', and is set to {value}' if value else ''}. "
                "For the value to choose, run attnbench's advise on this workflow."
            )
    return lines
