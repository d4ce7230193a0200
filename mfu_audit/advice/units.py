"""Times, sizes and counts as they appear in a finding."""

from collections.abc import Sequence

from mfu_audit.model import NS_PER_MS


def ms(time_ns: float) -> str:
    time_ms = time_ns / NS_PER_MS
    return f"{time_ms:.{0 if time_ms >= 99.5 else 1 if time_ms >= 0.995 else 2}f} ms"


def size(count: float) -> str:
    unit, name = next(
        (u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if count >= u or u == 1
    )
    return f"{count / unit:.{0 if count >= 9.95 * unit else 1}f} {name}"


def times(count: float, noun: str) -> str:
    number = f"{count:,.0f}" if count >= 9.5 or count == round(count) else f"{count:.1f}"
    return f"{number} {noun}{'s' * (number != '1')}"


def listing(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def inside(event: str) -> str:
    return f"inside {event}" if event else "outside any operator or label"
