"""Floor 3: the result file."""
