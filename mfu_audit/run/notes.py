"""What a result cannot show, or had to assume."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    code: str  # stable
    message: str
