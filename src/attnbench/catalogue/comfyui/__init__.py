"""What ComfyUI does: its versions, its settings, its default kernel and its fall-backs."""
