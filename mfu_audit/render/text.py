"""Keeps text that came from a trace or a log from acting as markup or as a terminal command."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"([\\`*_\[\]<>|&~$!#@])")


def printable(text: str) -> str:
    """Spell out control characters. Wrap the result in `rich.text.Text`, which reads no markup."""
    return _CONTROLS.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\1", printable(text))
