"""Plain words for a reader who has never opened a trace."""

from mfu_audit.compare.changes import Comparison
from mfu_audit.model import CAUSES, Note, Report
from mfu_audit.render import phrases
from mfu_audit.render.palette import TITLES

MEANINGS = {
    "useful": "the model's maths, at peak speed",
    "unrated_compute": "compute whose worth is unknown",
    "compute_efficiency": "computing, but below peak speed",
    "recomputation": "doing the forward pass again",
    "exposed_communication": "moving data, with compute stopped",
    "straggler_wait": "waiting for a late rank",
    "pipeline_bubble": "waiting for another pipeline stage",
    "host_overhead": "waiting for Python, data or copies",
}
VERDICTS = {"faster": "Faster", "slower": "Slower", "noise": "No real change", "unknown": "Not proven"}


def cause_ms(report: Report, cause: str, time_ms: float) -> str:
    """A cause that the trace shows only in part is never a plain figure."""
    if cause not in report.unknown_causes:
        return phrases.ms(time_ms)
    return f"≥ {phrases.ms(time_ms)}" if time_ms else "unknown"


def details(report: Report, cause: str, most: int = 4) -> list[str]:
    return [": ".join(detail.rsplit(" ", 1)) for detail in phrases.details(report, cause, most)]


def mfu_caveats(report: Report) -> list[Note]:
    """The notes that say why the MFU is unknown or a range, and how to get it."""
    if report.mfu is not None and not report.mfu_is_range:
        return []
    return [
        note for note in report.notes if "--peak-tflops" in note.message or "--model-flops" in note.message
    ]


def summary(report: Report) -> str:
    ledger_ms, step = report.ledger_ms, f"Of each {phrases.ms(report.step_ms)} ms step"
    if phrases.is_unknown(report, "useful"):
        opening = f"{step}, the useful part is unknown."
    else:
        at_least = "at least " * report.mfu_is_range
        opening = f"{step}, {at_least}{phrases.ms(ledger_ms['useful'])} ms is useful work."
    largest = max(CAUSES[2:], key=ledger_ms.__getitem__)
    if not ledger_ms[largest]:
        return opening
    at_least = "at least " * (largest in report.unknown_causes)
    loss = f"{TITLES[largest]} ({MEANINGS[largest]}): {at_least}{phrases.ms(ledger_ms[largest])}\N{NO-BREAK SPACE}ms"
    hides_waits = largest == "exposed_communication" and "straggler_wait" in report.unknown_causes
    return (
        f"{opening} The largest loss is {loss}." + " Some of it may be waiting for late ranks." * hides_waits
    )


def prediction(comparison: Comparison) -> str:
    rules = ", ".join(found.rule for found in comparison.predictions if found.fixed)
    predicted = phrases.ms(comparison.predicted_gain_ms or 0.0)
    return f"Fixing {rules} was predicted to gain {predicted} ms. The real gain is {phrases.ms(comparison.gain_ms)} ms."
