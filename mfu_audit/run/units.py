"""Quantities as people type and read them: 70B, 1h30m, 10GB/s."""

import math
import re

from mfu_audit.errors import AuditError

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for name in names.split()
}
_COUNTS = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_PREFIXES = " kmgt"


def parse_duration_s(flag: str, text: str, *, allow_zero: bool = False) -> float:
    """A bare number is seconds."""
    compact = text.lower().replace(" ", "")
    if re.fullmatch(_NUMBER, compact):
        compact += "s"
    parts = re.findall(_NUMBER + "([a-z]+)", compact)
    if not parts or "".join(map("".join, parts)) != compact or any(unit not in _SECONDS for _, unit in parts):
        raise AuditError(f"{flag} {text}: expected a time such as 45s, 1m, 1h30m or 2d")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    return 0.0 if allow_zero and seconds == 0 else positive(flag, seconds)


def parse_count(flag: str, text: str) -> float:
    match = re.fullmatch(_NUMBER + "([kmbgt]?)", re.sub("[ ,_]", "", text.lower()))
    if not match or re.search(r",(?!\d{3}(\D|$))", text):  # "1,5B" is a decimal comma, not 15B
        raise AuditError(f"{flag} {text}: expected a count such as 70B, 350M or 7e9")
    return positive(flag, float(match[1]) * _COUNTS[match[2]])


def parse_bytes_per_s(flag: str, text: str) -> float:
    """The unit is required, and its case matters: Gb/s is an eighth of GB/s."""
    match = re.fullmatch(_NUMBER + "([kKmMgGtT]?)(i?)(B|bit|b)(?:/s|ps)?", text.replace(" ", ""))
    if not match:
        raise AuditError(f"{flag} {text}: expected a rate such as 10GB/s, 800MiB/s or 100Gbit/s")
    scale = (1024 if match[3] else 1000) ** _PREFIXES.index(match[2].lower() or " ")
    return positive(flag, float(match[1]) * scale / (1 if match[4] == "B" else 8))


def positive(flag: str, value: float) -> float:
    if not (math.isfinite(value) and 1e-9 < value < 1e18):
        raise AuditError(f"{flag}: must be above zero and of a realistic size, not {value:g}")
    return value


def duration_text(seconds: float) -> str:
    for limit_s, unit_s, unit in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h")):
        if seconds < limit_s:
            return f"{seconds / unit_s:.1f} {unit}" if seconds else "0 s"
    return f"{seconds / 86400:.1f} d"


def bytes_text(count: float) -> str:
    for unit_bytes, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit_bytes:
            return f"{count / unit_bytes:.4g} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def ranks_text(ranks: "tuple[int, ...] | list[int]") -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"
