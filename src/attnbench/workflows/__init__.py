"""Floor 3: the readers of workflows, captures and case files."""
