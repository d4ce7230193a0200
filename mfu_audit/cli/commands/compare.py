"""mfu-audit compare"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mfu_audit.cli.output import check_outputs, write_output


def compare(
    before: Annotated[Path, Argument(help="Traces or a JSON report, before a change.")],
    after: Annotated[Path, Argument(help="The same, after it.")],
    json: Annotated[str | None, Option(metavar="FILE", help="Write JSON; - is standard output.")] = None,
    peak_tflops: Annotated[float | None, Option(metavar="X", help="The device's dense 16-bit peak.")] = None,
) -> None:
    """Show what a change gained, by cause and operator, beside the prediction and the noise."""
    from mfu_audit.cli import console
    from mfu_audit.compare.changes import compare_reports
    from mfu_audit.compare.sides import load_sides
    from mfu_audit.options import Options
    from mfu_audit.render.json_text import to_json
    from mfu_audit.render.terminal import comparison_lines

    uses_stdout = check_outputs([json])
    options = Options(peak_tflops=peak_tflops)
    reports, files = load_sides([(before, options), (after, options)], console.show_progress)
    check_outputs([json], inputs=files)
    comparison = compare_reports(*reports)
    if not uses_stdout:
        console.show(comparison_lines(comparison))
    console.show_notes(comparison.notes)
    if json:
        write_output(json, to_json(comparison))
