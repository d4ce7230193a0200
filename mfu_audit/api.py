"""Audit: a result with its tables, figures and notebook view."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from mfu_audit.model import CollectiveRow, DetailRow, Finding, Note, OpRow
from mfu_audit.options import Options
from mfu_audit.pipeline import Result, audit_traces
from mfu_audit.render import tables
from mfu_audit.render.terminal import note_lines, report_lines


class Audit:
    """What `analyze` returns. Times are ms per step, ratios run from 0 to 1, and unknown is None."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._report = report = result.report
        self.step_ms = report.step_ms
        self.mfu = report.mfu
        self.mfu_max = report.mfu_max
        self.mfu_palm = report.mfu_palm
        self.hfu = report.hfu

    @property
    def ledger(self) -> pd.DataFrame:
        """The step by cause. Where `known` is false, `ms` is a lower bound."""
        return tables.ledger_frame(self._report)

    @property
    def details(self) -> pd.DataFrame:
        return tables.frame(self._report.details, DetailRow)

    @property
    def ranks(self) -> pd.DataFrame:
        return tables.frame_with_causes(self._report.ranks)

    @property
    def steps(self) -> pd.DataFrame:
        return tables.frame_with_causes(self._report.by_step)

    @cached_property
    def segments(self) -> pd.DataFrame:
        """Every segment of every rank and step, in ns from the start of its step."""
        return tables.segments_frame(self._result.timelines())

    @property
    def ops(self) -> pd.DataFrame:
        return tables.frame(self._report.ops, OpRow)

    @property
    def collectives(self) -> pd.DataFrame:
        return tables.frame(self._report.collectives, CollectiveRow)

    @property
    def findings(self) -> pd.DataFrame:
        return tables.frame(self._report.findings, Finding)

    @property
    def notes(self) -> pd.DataFrame:
        return tables.frame(self._report.notes, Note)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        report: dict[str, Any] = msgspec.to_builtins(self._report)
        return report

    def __repr__(self) -> str:
        lines = [*report_lines(self._report), *note_lines(self._report.notes)]
        return "\n".join(line.plain.rstrip() for line in lines)


def analyze(
    path: str | os.PathLike[str],
    *,
    step: int | None = None,
    peak_tflops: float | None = None,
    comm_kernel: str | Sequence[str] = (),
    model_flops: float | None = None,
    model_config: str | os.PathLike[str] | None = None,
    tokens: float | None = None,
    seq_len: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Audit:
    """Audit a trace or a folder of traces. The options are those of `mfu-audit report`.

    Raises AuditError for unusable input.
    """
    options = Options(
        step=step,
        peak_tflops=peak_tflops,
        comm_kernels=(comm_kernel,) if isinstance(comm_kernel, str) else tuple(comm_kernel),
        model_flops=model_flops,
        model_config=None if model_config is None else Path(model_config).expanduser(),
        tokens=tokens,
        seq_len=seq_len,
        jobs=jobs,
        scheduler=scheduler,
    )
    return Audit(audit_traces(Path(path).expanduser(), options))
