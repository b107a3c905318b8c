"""What ComfyUI does: its version, settings, dtype, default kernel and fall-backs. Nothing here imports torch."""
