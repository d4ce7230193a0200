"""What all charts share: the look, and text that plotly will not read as markup."""

import html
from typing import Any

from mfu_audit.render.text import printable

Spec = dict[str, Any]

FONT = '-apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif'
# Greys for whatever is not a cause.
INK, MUTED, RULE, PALE = "#1b2430", "#5b6573", "#dfe3e8", "#f0f2f5"


def shorten(text: str, most: int) -> str:
    """Keeps both ends: generated kernel names differ only in their last characters."""
    text = printable(text)
    tail = most // 4
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[-tail:]}"


def plot_text(text: str, most: int = 80) -> str:
    """Plotly reads a subset of HTML, and in a notebook TeX between dollar signs."""
    return html.escape(shorten(text, most), quote=False).replace("$", "&#36;")


def small(markup: str) -> str:
    return f'<span style="font-size:11.5px;color:{MUTED}">{markup}</span>'


def axis(title: str = "", **settings: Any) -> Spec:
    look = {
        "gridcolor": PALE,
        "zeroline": False,
        "ticks": "",
        "fixedrange": True,
        "tickfont": {"color": MUTED, "size": 12},
    }
    return look | {"title": {"text": title, "font": {"color": MUTED, "size": 12}, "standoff": 8}} | settings


def row_axis(labels: list[str], **settings: Any) -> Spec:
    """Row i is at y = i, the first on top."""
    ticks: Spec = {
        "tickvals": list(range(len(labels))),
        "ticktext": labels,
        "tickfont": {"color": INK, "size": 13},
    }
    return axis(range=[len(labels) - 0.5, -0.5], showgrid=False, ticklabelstandoff=8, **ticks) | settings


def label(text: str, x: float, y: float, **settings: Any) -> Spec:
    return {"text": text, "x": x, "y": y, "showarrow": False, **settings}


def chart(data: list[Spec], height: int, margins: tuple[int, int, int, int], **layout: Any) -> Spec:
    """Margins run clockwise from the top, as in CSS."""
    look = {
        "template": {},
        "height": height,
        "margin": dict(zip("trbl", margins, strict=True)),
        "font": {"family": FONT, "size": 13, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "showlegend": False,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": MUTED, "font": {"color": INK}, "align": "left"},
    }
    return {"data": data, "layout": look | layout}
