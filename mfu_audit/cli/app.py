"""Assembles the commands and turns an AuditError into one line and exit status 2."""

import importlib
import pkgutil
import sys

import typer

from mfu_audit.cli import commands
from mfu_audit.errors import AuditError
from mfu_audit.render.text import printable

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def overview() -> None:
    """Where each millisecond of a PyTorch training step goes, and what to change first."""


for _info in pkgutil.iter_modules(commands.__path__):
    _module = importlib.import_module(f"{commands.__name__}.{_info.name}")
    app.command(context_settings=getattr(_module, "CONTEXT_SETTINGS", None))(getattr(_module, _info.name))


def main() -> None:
    try:
        app(prog_name="mfu-audit")
    except AuditError as error:
        print(f"mfu-audit: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
