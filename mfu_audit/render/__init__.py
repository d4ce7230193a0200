"""Terminal, JSON, Markdown, HTML and figures. Draws, never computes."""
