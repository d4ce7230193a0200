"""Decodes a trace file a piece at a time, so that memory does not grow with its size."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, cast

import msgspec

from mfu_audit.errors import AuditError
from mfu_audit.trace.schema import Ending, Event, Header

PIECE_BYTES = 2 << 20
MAX_HEADER_BYTES = 64 << 20
MAX_PIECE_BYTES = 64 << 20

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_LIST = re.compile(rb'\s*\[(?=\s*\{.{0,65536}?"ph"\s*:)', re.DOTALL)
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*(?=\{)")
_EVENTS = msgspec.json.Decoder(list[Event], strict=False)
_ENDING = msgspec.json.Decoder(Ending, strict=False)


class NotATraceError(AuditError):
    """Some other file: harmless beside traces, an error when it is the only input."""


class DamagedTraceError(AuditError):
    """A trace that cannot be read."""


def open_trace(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


class Pieces:
    """Iterate for lists of events. `header` is complete once the iteration has ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = Header()

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            with open_trace(self.path) as stream:
                yield from self._decode(stream)
        except EOFError as error:
            raise DamagedTraceError(f"{self.path}: the gzip file is cut off") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DamagedTraceError(f"{self.path}: not valid gzip ({error})") from error
        except OSError as error:
            raise DamagedTraceError(f"{self.path}: {error.strerror or error}") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedTraceError(f"{self.path}: cut off or not valid JSON ({error})") from error

    def _decode(self, stream: IO[bytes]) -> Iterator[list[Event]]:
        opening, pending = self._find_events(stream)
        while chunk := stream.read(PIECE_BYTES):
            events, pending = _whole_events(pending)
            yield events
            if len(pending) > MAX_PIECE_BYTES:
                raise msgspec.DecodeError(f"no whole event in {MAX_PIECE_BYTES >> 20} MB")
            pending += chunk
        if not opening:
            yield _EVENTS.decode(b"[" + pending)
            return
        ending = _ENDING.decode(opening + pending)
        events, ending.events = ending.events, []
        self.header = ending
        yield events

    def _find_events(self, stream: IO[bytes]) -> tuple[bytes, bytes]:
        """Split the first bytes where the events begin. A bare list of events has no opening."""
        text = stream.read(PIECE_BYTES).removeprefix(codecs.BOM_UTF8)
        if bare := _BARE_LIST.match(text):
            return b"", text[bare.end() :]
        while text.lstrip()[:1] == b"{" and len(text) < MAX_HEADER_BYTES:
            if key := _EVENTS_KEY.search(text):
                return text[: key.end()], text[key.end() :]
            if not (chunk := stream.read(max(PIECE_BYTES, len(text)))):
                break
            text += chunk
        if text.startswith(b"\x1f\x8b"):
            raise DamagedTraceError(f"{self.path}: holds gzip data; its name must end in .gz")
        cause = "it is not UTF-8 JSON with a traceEvents list" if text.strip() else "the file is empty"
        raise NotATraceError(f"{self.path}: not a torch.profiler trace: {cause}")


def _whole_events(text: bytes) -> tuple[list[Event], bytes]:
    """Decode up to the last border between events. A false border, say inside a name, fails to parse."""
    borders = list(_BETWEEN_OBJECTS.finditer(text, max(0, len(text) - 8192)))
    for border in islice(reversed(borders or list(_BETWEEN_OBJECTS.finditer(text))), 4):
        try:
            return _EVENTS.decode(b"[" + text[: border.start() + 1] + b"]"), text[border.end() :]
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            continue
    return [], text
