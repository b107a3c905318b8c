"""Terminal, CSV, Markdown and HTML output."""
