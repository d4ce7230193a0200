"""Account for every millisecond of a PyTorch training step."""

__version__ = "0.1.0"
