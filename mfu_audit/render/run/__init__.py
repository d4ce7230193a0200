"""Terminal and JSON views of the whole run."""
