"""Each matmul, convolution and attention shape under the device's limits."""

import math
from bisect import bisect_left
from itertools import accumulate

from mfu_audit.model import Device, OpRow, Report
from mfu_audit.render import phrases
from mfu_audit.render.figures.style import INK, MUTED, RULE, Spec, axis, chart, label, plot_text
from mfu_audit.render.palette import COLOURS

NOTHING_RATED = "No matmul has recorded shapes, so there is no roofline. Record with record_shapes=True."
_SYMBOLS = {"matmul": "circle", "convolution": "square", "attention": "diamond"}
_MOST_POINTS = 500
# Trifles would stretch the axes over many decades.
_DRAWN_SHARE = 0.97


def rated_points(report: Report) -> list[tuple[float, float, OpRow]]:
    """FLOPs a byte and TFLOP/s, of the longest operators."""
    points = [
        (op.flops / op.bytes, op.tflops, op) for op in report.ops if op.flops and op.bytes and op.tflops
    ]
    ends_ms = list(accumulate(op.ms for _, _, op in points))
    count = bisect_left(ends_ms, _DRAWN_SHARE * ends_ms[-1]) + 1 if points else 0
    return points[: min(count, _MOST_POINTS)]


def roofline_figure(report: Report) -> Spec:
    if not (points := rated_points(report)):
        notice = label(NOTHING_RATED, 0.5, 0.5, xref="paper", yref="paper")
        return chart(
            [], 120, (0, 0, 0, 0), xaxis={"visible": False}, yaxis={"visible": False}, annotations=[notice]
        )
    device, longest_ms = report.device, max(op.ms for _, _, op in points)
    xs, ys = [x for x, _, _ in points], [y for _, y, _ in points]
    if device.peak_tflops:
        ys.append(device.peak_tflops)
        xs += [1000 * device.peak_tflops / device.memory_gb_s] if device.memory_gb_s else []
    x_range, y_range = (min(xs) / 3, max(xs) * 2.5), (min(ys) / 2, max(ys) * 1.5)
    groups: dict[str, list[tuple[float, float, OpRow]]] = {}
    for point in points:
        groups.setdefault("recomputed " * point[2].recomputed + point[2].kind, []).append(point)
    dots = [_dots(name, group, longest_ms, device) for name, group in groups.items()]
    figure = chart(
        dots + _roofs(device, x_range),
        380,
        (30, 12, 50, 64),
        xaxis=_log_axis("FLOPs for each byte moved", x_range),
        yaxis=_log_axis("TFLOP/s", y_range),
        showlegend=True,
    )
    figure["layout"]["legend"] |= {"itemsizing": "constant", "font": {"size": 12}}
    return figure


def _log_axis(title: str, ends: tuple[float, float]) -> Spec:
    low, high = map(math.log10, ends)
    digits = (1, 2, 5) if high - low < 3.2 else (1,)
    ticks = [
        digit * 10.0**power for power in range(math.floor(low) - 3, math.ceil(high) + 2) for digit in digits
    ]
    look = {"fixedrange": False, "showline": True, "linecolor": RULE, "ticktext": [f"{t:g}" for t in ticks]}
    return axis(title, type="log", range=[low, high], tickvals=ticks, **look)


def _dots(name: str, points: list[tuple[float, float, OpRow]], longest_ms: float, device: Device) -> Spec:
    ops = [op for _, _, op in points]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [x for x, _, _ in points],
        "y": [y for _, y, _ in points],
        "marker": {
            "size": [round(max(5, 30 * math.sqrt(op.ms / longest_ms)), 1) for op in ops],
            "symbol": _SYMBOLS.get(ops[0].kind, "circle"),
            "color": COLOURS["recomputation"] if ops[0].recomputed else INK,
            # Paler, recomputation's blue would pass for that of compute efficiency.
            "opacity": 1.0 if ops[0].recomputed else 0.5,
            "line": {"color": "white", "width": 1},
        },
        "hovertext": [_hover(op, tflops, device) for _, tflops, op in points],
        "hoverinfo": "text",
    }


def _hover(op: OpRow, tflops: float, device: Device) -> str:
    share = f", {tflops / device.peak_tflops:.0%} of the peak" if device.peak_tflops else ""
    lines = [
        f"<b>{plot_text(op.name)}</b> {op.phase}",
        plot_text(f"{op.shape} {op.dtype}"),
        plot_text(op.kernel),
        f"{tflops:.3g} TFLOP/s{share}",
        f"{phrases.ms(op.ms)} ms a step in {op.calls:.4g} calls",
    ]
    return "<br>".join(filter(None, lines))


def _roofs(device: Device, x_range: tuple[float, float]) -> list[Spec]:
    if not (peak := device.peak_tflops):
        return []

    def roof(name: str, top: float, line: Spec) -> Spec:
        xs, ys = [x_range[0] / 1000, x_range[1] * 1000], [top, top]
        if device.memory_gb_s:
            slope = device.memory_gb_s / 1000
            xs, ys = [xs[0], top / slope, xs[1]], [xs[0] * slope, top, top]
        return {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "x": xs,
            "y": ys,
            "line": line,
            "hoverinfo": "skip",
        }

    memory = f", {device.memory_gb_s:.0f} GB/s" if device.memory_gb_s else ""
    roofs = [roof(f"peak: {peak:.4g} TFLOP/s{memory}", peak, {"color": INK, "width": 2})]
    if (share := device.best_matmul_share) and share < 1:
        dotted = {"color": MUTED, "width": 1.5, "dash": "dot"}
        roofs.append(roof(f"best known matmul: {share * peak:.0f}", share * peak, dotted))
    return roofs
