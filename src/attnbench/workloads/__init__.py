"""What to measure: cases, the standard rows, models, suites and case files."""
