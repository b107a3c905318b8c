"""Floor 2: one complete record for each call, kernel, model and ComfyUI."""
