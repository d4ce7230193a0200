"""Reads the side file that the collector writes beside each trace."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mfu_audit.errors import AuditError

SUFFIX = ".mfu-audit.json"
VERSION = 1


class SideGroup(Struct, frozen=True):
    name: str
    description: str | None = None
    ranks: list[int] | None = None


class SideCollective(Struct, frozen=True):
    time_ns: int
    group: str | None = None
    seq: int | None = None


class CpuPeak(Struct, frozen=True):
    tflops: float
    name: str | None = None
    dtype: str | None = None
    threads: int | None = None


class Loader(Struct, frozen=True):
    num_workers: int | None = None
    pin_memory: bool | None = None


class Pipeline(Struct, frozen=True):
    schedule: str | None = None
    stages: int | None = None
    microbatches: int | None = None
    local_stages: list[int] | None = None


class SideFile(Struct, frozen=True):
    """The default instance stands for a plain trace, which has no side file."""

    launch: str | None = None
    launched_unix_s: float | None = None
    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    frameworks: list[str] | None = None
    steps: list[int] | None = None
    compiled_steps: list[int] | None = None
    unprofiled_step_ms: list[float] | None = None
    groups: list[SideGroup] | None = None
    collectives: list[SideCollective] | None = None
    cpu_peak: CpuPeak | None = None
    cpu_count: int | None = None
    ddp_bucket_mb: float | None = None
    loaders: list[Loader] | None = None
    peak_memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    pipeline: Pipeline | None = None
    buffer_overflow: bool | None = None
    model_flops: float | None = None
    model_config: dict[str, Any] | None = None
    tokens: float | None = None
    seq_len: int | None = None


class _Stamp(Struct):
    version: int


def side_path(trace: Path) -> Path:
    stem = trace.name.lower().removesuffix(".gz").removesuffix(".json").removesuffix(".trace")
    return trace.with_name(trace.name[: len(stem)] + SUFFIX)


def read_side_file(trace: Path) -> SideFile:
    path = side_path(trace)
    if not path.is_file():
        return SideFile()
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Stamp).version
        if version > VERSION:
            raise AuditError(f"{path}: side file version {version} needs a newer mfu-audit")
        return msgspec.json.decode(text, type=SideFile)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise AuditError(f"{path}: unreadable side file ({error})") from error
