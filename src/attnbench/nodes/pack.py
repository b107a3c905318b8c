"""What ComfyUI looks for in a custom node."""

import contextlib

from ..base.identity import read_asset
from .auto.node import AttentionAuto
from .auto.unwired import watch_prompts
from .capture import AttentionCapture
from .host import comfy_module, own_folder

NODE_SCRIPTS = {"attnbench.js": read_asset("nodes/node.js"), "wiring.js": read_asset("nodes/wiring.js")}
NODE_CLASS_MAPPINGS = {"AttentionAuto": AttentionAuto, "AttentionCapture": AttentionCapture}
NODE_DISPLAY_NAME_MAPPINGS = {"AttentionAuto": "Attention Auto", "AttentionCapture": "Attention Capture"}


def _offer_front_end_script() -> None:
    """ComfyUI serves such a script only from a folder, which the single file lacks."""
    if (folders := getattr(comfy_module("nodes"), "EXTENSION_WEB_DIRS", None)) is not None:
        with contextlib.suppress(OSError):
            folder = own_folder() / "web"
            folder.mkdir(parents=True, exist_ok=True)
            for name, script in NODE_SCRIPTS.items():
                (folder / name).write_text(script, "utf-8")
            folders["attnbench_nodes"] = str(folder)


_offer_front_end_script()
watch_prompts()
