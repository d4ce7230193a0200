"""A sortable table, as the templates take it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from mfu_audit.render.figures.style import shorten

MOST_ROWS = 2000


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    # The text in full, where it may be cut.
    tip: str = ""
    # A second, smaller line.
    under: str = ""
    colour: str = ""


@dataclass(frozen=True)
class Grid:
    headings: Sequence[str]
    # A letter a column: text, a number, or code, which is cut to one line.
    kinds: str
    rows: list[list[Cell]]
    count: int
    # How many rows show before the reader asks for all, and on paper.
    shown: int


def grid(headings: Sequence[str], kinds: str, rows: Iterable[Sequence[Cell | str]], shown: int = 12) -> Grid:
    remaining = iter(rows)
    kept = [[Cell(c) if isinstance(c, str) else c for c in row] for row in islice(remaining, MOST_ROWS)]
    count = len(kept) + sum(1 for _ in remaining)
    return Grid(headings, kinds, kept, count, count if count <= shown + 3 else shown)


def number(value: float | None, spec: str = ".2f", missing: str = "unknown") -> Cell:
    return Cell(missing) if value is None else Cell(format(value, spec), value)


def name(text: str, under: str = "", most: int = 100) -> Cell:
    is_cut = max(len(text), len(under)) > min(most, 32)
    tip = shorten(f"{text} {under}".strip(), 500) if is_cut else ""
    return Cell(shorten(text, most), tip=tip, under=shorten(under, most))
