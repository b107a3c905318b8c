"""Floor 5: the two ComfyUI nodes."""
