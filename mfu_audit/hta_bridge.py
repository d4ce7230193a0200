"""Opens an audit's traces in Holistic Trace Analysis."""

from typing import Any

from mfu_audit.errors import AuditError
from mfu_audit.pipeline import Result


def open_in_hta(result: Result) -> Any:
    if result.report.device.kind == "cpu":
        raise AuditError("Holistic Trace Analysis reads GPU traces only, and this job ran on a CPU")
    try:
        from hta.trace_analysis import TraceAnalysis
    except ImportError as error:
        raise AuditError(f"to_hta() needs the extra `hta`: pip install traceinsight ({error})") from error
    # HTA takes one file for each rank, so a rank with several captures gives its first.
    files = {member.rank: str(member.summary.path.absolute()) for member in reversed(result.job.members)}
    return TraceAnalysis(dict(sorted(files.items())), trace_dir="/", include_last_profiler_step=True)
