"""Output files: checked before the work starts, and written whole or not at all."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mfu_audit.errors import AuditError

STDOUT = "-"


def check_outputs(targets: Iterable[str | None], inputs: Iterable[Path] = ()) -> bool:
    """Refuse targets that cannot be written. Returns whether one of them is standard output."""
    named = [target for target in targets if target is not None]
    protected = {path.resolve() for path in inputs}
    places = [target if target == STDOUT else Path(target).resolve() for target in named]
    for target, place in zip(named, places, strict=True):
        if places.count(place) > 1:
            raise AuditError(f"{target}: given for two outputs")
        if target == STDOUT:
            continue
        if place in protected:
            raise AuditError(f"{target}: is an input, and writing would destroy it")
        if Path(target).is_dir():
            raise AuditError(f"{target}: is a folder; give a file name")
        if not Path(target).parent.is_dir():
            raise AuditError(f"{target}: its folder does not exist")
        if not Path(target).exists() and not os.access(Path(target).parent, os.W_OK):
            raise AuditError(f"{target}: its folder cannot be written to")
    return STDOUT in named


@contextmanager
def open_output(target: str) -> Iterator[BinaryIO]:
    if target == STDOUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    path = Path(target)
    try:
        if path.exists() and not path.is_file():  # /dev/null or a pipe must not be replaced
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AuditError(f"{target}: cannot write: {error.strerror}") from error


def write_output(target: str, text: str) -> None:
    with open_output(target) as stream:
        stream.write(text.encode(errors="replace"))
