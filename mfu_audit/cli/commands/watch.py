"""mfu-audit watch"""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from mfu_audit.errors import AuditError
from mfu_audit.render.text import printable

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the job.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The run's folder. Give the same one after a restart.")
    ] = Path("step-logs"),
    norm_every: Annotated[
        int, typer.Option(min=0, metavar="N", help="Log the gradient norm every Nth step; 0 is never.")
    ] = 10,
    fingerprint: Annotated[
        bool, typer.Option("--fingerprint", help="Log a digest of every step's gradients, for `compare`.")
    ] = False,
) -> None:
    """Run a job unedited and keep a step log of each rank, for `history`."""
    from mfu_audit.collect.launch import NEVER_LOADED, LaunchError
    from mfu_audit.collect.watch.command import run_watched

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AuditError(f"{out}: cannot make the folder: {error.strerror}") from error
    if not os.access(out, os.W_OK):
        raise AuditError(f"{out}: cannot write to this folder")
    try:
        outcome = run_watched(command, out, norm_every, fingerprint)
    except LaunchError as error:
        raise AuditError(str(error)) from error

    if outcome.noted("stepped") or (outcome.returncode and any(out.glob("rank*.steps.jsonl"))):
        message = f"the step logs are in {out}. Next: mfu-audit history {shlex.quote(str(out))}"
    elif outcome.hook_loaded:
        message = "no optimizer step was seen on this host, so none was logged"
    else:
        message = f"nothing was logged on this host: {NEVER_LOADED}"
    print(f"mfu-audit: {printable(message)}", file=sys.stderr, flush=True)
    outcome.exit()
