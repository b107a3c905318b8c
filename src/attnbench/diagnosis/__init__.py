"""From an error or a console log to its cause and remedy."""
