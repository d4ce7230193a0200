"""Reads a folder of step logs into compact arrays, one `Process` a file."""

import codecs
import gzip
import zlib
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from mfu_audit.errors import AuditError
from mfu_audit.run.notes import Note
from mfu_audit.run.records import (
    VERSION,
    End,
    Event,
    Exit,
    Grad,
    Launch,
    Load,
    Resume,
    Save,
    Saved,
    Start,
    StepRow,
)
from mfu_audit.run.units import counted

_PATTERNS = ("*.steps.jsonl", "*.steps.jsonl.gz")
_DECODER: msgspec.json.Decoder[StepRow | Event] = msgspec.json.Decoder(StepRow | Event)
_UNDECODABLE = (msgspec.MsgspecError, UnicodeDecodeError)
_MAX_MISSING_STEPS = 1_000_000


@dataclass
class Process:
    """One life of one rank. Index i of the step arrays is the process's step i + 1."""

    start: Start
    end_us: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    busy_us: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    grad_steps: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    grad_norms: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))  # inf when not finite
    digests: dict[int, str] = field(default_factory=dict)
    loss_scaled: bool = False
    steps_before: int | None = None
    saves: list[Save] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    end: End | None = None
    exit: Exit | None = None

    @property
    def rank(self) -> int:
        return self.start.rank

    @property
    def host(self) -> str:
        return self.start.host

    @property
    def steps(self) -> int:
        return len(self.end_us)

    @property
    def last_step_us(self) -> int:
        return int(self.end_us[-1]) if self.steps else self.start.time_us

    @property
    def last_seen_us(self) -> int:
        events = [*self.saves[-1:], *self.saved[-1:], self.end or self.exit]
        return max([self.last_step_us, *(event.time_us for event in events if event)])


@dataclass(frozen=True)
class StepLogs:
    processes: list[Process]
    command_exits: list[Exit]  # of watched commands that were no rank themselves
    notes: list[Note]


def is_step_log_folder(path: str | Path) -> bool:
    return bool(_log_files(Path(path)))


def read_step_logs(folder: Path, *, with_digests: bool = False) -> StepLogs:
    if not folder.is_dir():
        raise AuditError(f"{folder}: {'is a file; give its folder' if folder.exists() else 'no such folder'}")
    files = _log_files(folder)
    if not files:
        raise AuditError(f"{folder}: holds no step log (*.steps.jsonl); record one with `mfu-audit watch`")

    processes: dict[tuple[str, int, int], Process] = {}
    exits: set[tuple[str, Exit]] = set()
    damaged: dict[str, int] = {}
    for path in files:
        lines, skipped = _read_lines(path)
        header = lines[0] if lines else None
        if isinstance(header, Start):
            process = _process(path, header, lines, with_digests)
            key = (header.host, header.pid, header.time_us)
            if key not in processes or process.steps >= processes[key].steps:  # of two copies, the later
                processes[key] = process
        elif isinstance(header, Launch):
            exits.update((header.host, line) for line in lines if isinstance(line, Exit))
        elif lines:
            raise AuditError(f"{path}: the first line, which says whose log this is, is missing or damaged")
        if skipped:
            damaged[path.name] = skipped

    notes = []
    if damaged:
        message = (
            f"Skipped {counted(sum(damaged.values()), 'cut-off or damaged line')} in "
            f"{counted(len(damaged), 'file')}, first in {next(iter(damaged))}. All other lines were read."
        )
        notes.append(Note("damaged-lines", message))
    found = list(processes.values())
    command_exits = _attach_exits(found, exits)
    return StepLogs(found, command_exits, notes)


def _log_files(folder: Path) -> list[Path]:
    """The logs in the folder, and in its subfolders, where they were gathered host by host."""
    patterns = (prefix + pattern for prefix in ("", "*/") for pattern in _PATTERNS)
    paths = chain.from_iterable(map(folder.glob, patterns))
    return sorted(path for path in paths if not path.name.startswith("."))


def _read_lines(path: Path) -> tuple[list[StepRow | Event], int]:
    """The lines that can be read, and the number that cannot."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise AuditError(f"{path}: cannot read: {getattr(error, 'strerror', None) or error}") from error
    data = data.removeprefix(codecs.BOM_UTF8)
    _check_version(path, data[: data.find(b"\n") + 1])
    whole, _, last = data.rpartition(b"\n")  # a kill can cut the last line, so it is decoded apart
    try:
        lines, doubtful = _DECODER.decode_lines(whole), [last]
    except _UNDECODABLE:
        lines, doubtful = [], data.split(b"\n")
    skipped = 0
    for line in filter(bytes.strip, doubtful):
        try:
            lines.append(_DECODER.decode(line.strip(b"\0")))  # a crashed host leaves runs of zeros
        except _UNDECODABLE:
            skipped += 1
    return lines, skipped


class _Versioned(msgspec.Struct):
    version: int


def _check_version(path: Path, first_line: bytes) -> None:
    try:
        version = msgspec.json.decode(first_line, type=_Versioned).version
    except _UNDECODABLE:
        return  # reported as a damaged line
    if version > VERSION:
        raise AuditError(
            f"{path}: step log version {version} is newer than this mfu-audit reads ({VERSION}); upgrade it"
        )


def _process(path: Path, start: Start, lines: list[StepRow | Event], with_digests: bool) -> Process:
    process = Process(start)
    grads = []
    for event in [line for line in lines[1:] if type(line) is not tuple]:
        if isinstance(event, Grad):
            grads.append(event)
        elif isinstance(event, Save):
            process.saves.append(event)
        elif isinstance(event, Saved):
            process.saved.append(event)
        elif isinstance(event, Load):
            process.loads.append(event)
        elif isinstance(event, Resume):
            process.steps_before = event.steps_before
        elif isinstance(event, End):
            process.end = process.end or event
        else:
            raise AuditError(f"{path}: holds several logs joined together; keep one file for each process")
    process.loss_scaled = any(grad.loss_scaled for grad in grads)
    process.grad_norms = np.array([np.inf if grad.norm is None else grad.norm for grad in grads], np.float64)
    if with_digests:
        process.digests = {grad.step: grad.digest for grad in grads if grad.digest}
    try:
        process.grad_steps = np.array([grad.step for grad in grads], np.int64)
        rows = chain.from_iterable([line for line in lines if type(line) is tuple])
        _set_steps(path, process, np.fromiter(rows, np.int64).reshape(-1, 4))
    except OverflowError as error:
        raise AuditError(f"{path}: holds a number too large for a step or a time") from error
    return process


def _set_steps(path: Path, process: Process, rows: NDArray[np.int64]) -> None:
    if not len(rows):
        return
    numbers, end_us, _, busy_us = rows.T
    if np.any(np.diff(numbers, prepend=0) <= 0) or numbers[-1] > len(rows) + _MAX_MISSING_STEPS:
        raise AuditError(f"{path}: its steps are not numbered in order")
    if numbers[-1] > len(rows):  # steps whose lines are damaged share the gap evenly
        since_start_us = np.interp(
            np.arange(1, numbers[-1] + 1), np.r_[0, numbers], np.r_[0, end_us - process.start.time_us]
        )
        end_us = since_start_us.astype(np.int64) + process.start.time_us
    process.end_us = np.maximum.accumulate(np.maximum(end_us, process.start.time_us))
    process.busy_us = np.full(len(end_us), np.nan, np.float32)
    process.busy_us[numbers - 1] = busy_us


def _attach_exits(processes: list[Process], exits: set[tuple[str, Exit]]) -> list[Exit]:
    """Gives each exit to its process, adding those that died before they wrote. Returns the rest."""
    by_pid: dict[tuple[str, int], list[Process]] = {}
    by_rank: dict[tuple[str, int | None], list[Process]] = {}  # for ranks started through a shell script
    for process in processes:
        by_pid.setdefault((process.host, process.start.pid), []).append(process)
        by_rank.setdefault((process.host, process.rank), []).append(process)
    unmatched = []
    for host, exit in sorted(exits, key=lambda pair: (pair[1].time_us, pair[1].pid)):
        candidates = by_pid.get((host, exit.pid), []) + by_rank.get((host, exit.rank), [])
        owner = next((p for p in candidates if exit.start_us <= p.start.time_us <= exit.time_us), None)
        if owner:
            owner.exit = exit
        elif exit.rank is not None:
            start = Start(VERSION, exit.start_us, host, exit.pid, exit.rank, exit.world_size or 1)
            processes.append(Process(start, exit=exit))
        else:
            unmatched.append(exit)
    return unmatched
