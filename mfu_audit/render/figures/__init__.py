"""Charts as plain plotly specifications, which the page embeds and `Audit.figure` wraps."""
