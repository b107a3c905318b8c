"""One record for each model: its calls, its usual size, its names and its checkpoint's header."""
