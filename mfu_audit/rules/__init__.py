"""One finding a file: why it matters, its detector, its edit and its fix. A docstring is its page in the docs."""
