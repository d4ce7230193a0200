"""Run a step again with an edit, to predict what a fix gains."""
