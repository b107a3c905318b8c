"""Stands for a compiled extension."""
