"""Floor 1: errors, text, files, units, and what this program is."""
