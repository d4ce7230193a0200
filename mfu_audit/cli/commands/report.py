"""mfu-audit report"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mfu_audit.cli.output import check_outputs, write_output


def report(
    path: Annotated[Path, Argument(help="A torch.profiler trace or a folder of them, plain or gzip.")],
    step: Annotated[int | None, Option(metavar="N", help="Only this step.")] = None,
    json: Annotated[str | None, Option(metavar="FILE", help="Write JSON; - is standard output.")] = None,
    markdown: Annotated[str | None, Option(metavar="FILE", help="Write Markdown.")] = None,
    peak_tflops: Annotated[float | None, Option(metavar="X", help="The device's dense 16-bit peak.")] = None,
    comm_kernel: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Kernels that match are communication. Repeatable.")
    ] = None,
    model_flops: Annotated[
        float | None, Option(metavar="F", help="FLOPs of one step of the whole job.")
    ] = None,
    model_config: Annotated[Path | None, Option(metavar="FILE", help="A Hugging Face config.json.")] = None,
    tokens: Annotated[float | None, Option(metavar="N", help="Tokens in one step of the whole job.")] = None,
    seq_len: Annotated[int | None, Option(metavar="N", help="Sequence length, for --model-config.")] = None,
    fail_under: Annotated[
        str | None, Option(metavar="MFU", help="Exit 1 below this MFU: 0.4 or 40%.")
    ] = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Processes to use. Default: one a core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster instead.")] = None,
) -> None:
    """Account for every millisecond of a profiled step, and rank the fixes."""
    from mfu_audit.cli import console
    from mfu_audit.cli.threshold import is_under, parse_threshold
    from mfu_audit.options import Options
    from mfu_audit.pipeline import audit_traces
    from mfu_audit.render.json_text import to_json
    from mfu_audit.render.markdown import report_markdown
    from mfu_audit.render.terminal import report_lines

    uses_stdout = check_outputs([json, markdown])
    threshold = None if fail_under is None else parse_threshold(fail_under)
    options = Options(
        step,
        peak_tflops,
        tuple(comm_kernel or ()),
        model_flops,
        model_config,
        tokens,
        seq_len,
        jobs,
        scheduler,
    )
    result = audit_traces(path, options, console.show_progress)
    check_outputs([json, markdown], inputs=result.files)
    if not uses_stdout:
        console.show(report_lines(result.report, console.screen_width()))
    console.show_notes(result.report.notes)
    if json:
        write_output(json, to_json(result.report))
    if markdown:
        write_output(markdown, report_markdown(result.report))
    if threshold is not None and is_under(result.report, threshold):
        typer.echo(f"mfu-audit: the MFU of {result.report.mfu:.2%} is under {threshold:.2%}", err=True)
        raise typer.Exit(1)
