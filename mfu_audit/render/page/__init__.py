"""Pages that are one file and need no network, and the view in a notebook's cell."""
