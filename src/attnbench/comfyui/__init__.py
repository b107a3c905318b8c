"""The capture node and its file."""
