"""Kineto JSON to typed columns. Every quirk of the format ends here."""
