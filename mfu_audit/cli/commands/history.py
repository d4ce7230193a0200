"""mfu-audit history"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from mfu_audit.cli.output import check_outputs, write_output


def history(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `watch` wrote.")],
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write JSON; - is standard output.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write a page that works offline.")] = None,
) -> None:
    """Account for a whole run: goodput, failures, slow ranks, silent corruption."""
    from mfu_audit.render.run.history import history_text
    from mfu_audit.render.run.json_view import to_json
    from mfu_audit.render.run.screen import notes_text
    from mfu_audit.run.history import build_history

    stdout_is_taken = check_outputs([json, html])
    result = build_history(folder)
    if json is not None:
        write_output(json, to_json(result))
    if html is not None:
        from mfu_audit.render.page.history import history_page

        write_output(html, history_page(result))
    if not stdout_is_taken:
        write_output("-", history_text(result))
    sys.stderr.write(notes_text(result.notes))
