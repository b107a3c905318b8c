"""Pure functions on results."""
