"""From the events of a trace to the segments of each step."""
