"""A rule for each type of node says what it does to sizes, prompts and models."""
