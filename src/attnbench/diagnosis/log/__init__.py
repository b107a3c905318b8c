"""The reader of ComfyUI's console log."""
