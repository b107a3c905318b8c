"""The nodes that run inside ComfyUI."""
