"""--fail-under: a check that never passes or fails on an MFU that is not known."""

import math

from mfu_audit.errors import AuditError
from mfu_audit.model import Report


def parse_threshold(text: str) -> float:
    """0.4, 40 and 40% are the same."""
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise AuditError(f"--fail-under takes an MFU such as 0.4 or 40%, not {text}")
    return number / 100 if text.endswith("%") or number > 1 else number


def is_under(report: Report, threshold: float) -> bool:
    if report.mfu is None:
        raise AuditError(f"--fail-under cannot be checked: the MFU is unknown; {_remedy(report)}")
    # An MFU that is exactly the threshold must not fail by a rounding error.
    threshold -= 1e-9
    if report.mfu_is_range and report.mfu < threshold <= (report.mfu_max or 0):
        raise AuditError(
            f"--fail-under cannot be checked: the MFU lies between {report.mfu:.1%} and {report.mfu_max:.1%}; "
            "give the model's FLOPs with --model-flops or --model-config"
        )
    return report.mfu < threshold


def _remedy(report: Report) -> str:
    if any(note.code == "no-kernels" for note in report.notes):
        return "the trace holds no kernels"
    needed = ["--peak-tflops"] if report.device.peak_tflops is None else []
    needed += [] if report.model_flops_per_rank else ["--model-flops or --model-config"]
    return f"give {', and '.join(needed)}"
