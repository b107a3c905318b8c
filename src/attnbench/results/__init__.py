"""The result file: its name, its store and its older formats."""
