"""mfu-audit compare"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mfu_audit.cli.output import check_outputs, write_output
from mfu_audit.errors import AuditError


def compare(
    before: Annotated[Path, Argument(help="Traces, a JSON report or step logs, before a change.")],
    after: Annotated[Path, Argument(help="The same, after it.")],
    json: Annotated[str | None, Option(metavar="FILE", help="Write JSON; - is standard output.")] = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Write a page that works offline.")] = None,
    peak_tflops: Annotated[float | None, Option(metavar="X", help="The device's dense 16-bit peak.")] = None,
) -> None:
    """Show what a change gained, by cause and operator, beside the prediction and the noise.

    Given two folders from `watch --fingerprint`, name the first step and rank that differ, and exit 1.
    """
    from mfu_audit.cli import console
    from mfu_audit.compare.changes import compare_reports
    from mfu_audit.compare.sides import load_sides
    from mfu_audit.options import Options
    from mfu_audit.render.json_text import to_json
    from mfu_audit.render.terminal import comparison_lines

    uses_stdout = check_outputs([json, html])
    if _are_step_logs(before, after):
        if html or peak_tflops:
            raise AuditError("--html and --peak-tflops are for traces, and these are step logs")
        _compare_step_logs(before, after, json, uses_stdout)
        return
    options = Options(peak_tflops=peak_tflops)
    reports, files = load_sides([(before, options), (after, options)], console.show_progress)
    check_outputs([json, html], inputs=files)
    comparison = compare_reports(*reports)
    # Files first: a reader that closes the pipe early must not cost them.
    if json:
        write_output(json, to_json(comparison))
    if html:
        from mfu_audit.render.page.comparison import comparison_page

        write_output(html, comparison_page(comparison))
    if not uses_stdout:
        console.show(comparison_lines(comparison))
    console.show_notes(comparison.notes)


def _are_step_logs(before: Path, after: Path) -> bool:
    """Where only one side has step logs, both must be traces."""
    from mfu_audit.run.steplog import is_step_log_folder
    from mfu_audit.trace.discover import find_traces

    logs = [path for path in (before, after) if is_step_log_folder(path)]
    if len(logs) == 1:
        other = after if logs[0] == before else before
        try:
            find_traces(logs[0])
        except AuditError as error:
            problem = "has none" if other.exists() else "does not exist"
            raise AuditError(f"{logs[0]} holds step logs, but {other} {problem}") from error
    return len(logs) == 2


def _compare_step_logs(before: Path, after: Path, json: str | None, uses_stdout: bool) -> None:
    from mfu_audit.render.run.fingerprints import fingerprints_text
    from mfu_audit.render.run.json_view import to_json
    from mfu_audit.render.run.screen import notes_text
    from mfu_audit.run.fingerprints import compare_fingerprints

    check_outputs(
        [json], inputs=[log for folder in (before, after) for log in folder.rglob("*.steps.jsonl*")]
    )
    result = compare_fingerprints(before, after)
    if json:
        write_output(json, to_json(result))
    if not uses_stdout:
        write_output("-", fingerprints_text(result))
    sys.stderr.write(notes_text(result.notes))
    if result.verdict != "identical":
        raise Exit(1)
