"""What must hold for every report."""

import numpy as np
import pytest

from mfu_audit.model import CAUSES


def assert_conserved(audit):
    """In every rank and step, the segments tile the step to the nanosecond, and all totals are theirs."""
    report, segments = audit.to_dict(), audit.segments
    start_ns, end_ns = segments["start_ns"].to_numpy(), segments["end_ns"].to_numpy()
    assert (end_ns > start_ns).all()
    opens = start_ns == 0
    assert opens[0]
    assert (start_ns[1:] == end_ns[:-1])[~opens[1:]].all()

    ranks = segments["rank"].to_numpy()
    steps_of_rank = np.bincount(ranks[opens])
    weighted_ms = (end_ns - start_ns) / steps_of_rank[ranks] / np.count_nonzero(steps_of_rank) / 1e6
    causes = segments["cause"].to_numpy()
    expected = {cause: weighted_ms[causes == cause].sum() for cause in CAUSES}
    assert report["ledger_ms"] == pytest.approx(expected, rel=1e-9, abs=1e-9)
    for row in (report, *report["ranks"], *report["by_step"]):
        assert min(row["ledger_ms"].values()) >= 0
        assert sum(row["ledger_ms"].values()) == row["step_ms"]
    assert sum(row["ms"] for row in report["details"]) == pytest.approx(report["step_ms"], rel=1e-9)
    assert all(row["transfer_ms"] >= 0 and (row["wait_ms"] or 0) >= 0 for row in report["collectives"])


def ledger_part(report):
    """The figures of a report that the ledger alone decides."""
    keys = (
        "steps",
        "step_ms",
        "mfu",
        "hfu",
        "ledger_ms",
        "details",
        "ranks",
        "by_step",
        "ops",
        "collectives",
    )
    return {key: report[key] for key in keys}


def assert_ledger(row, **expected_ms):
    """The named causes take these times, and all others none."""
    assert row["ledger_ms"] == pytest.approx(dict.fromkeys(CAUSES, 0) | expected_ms, abs=1e-5)


def by_rank(report, cause):
    return [row["ledger_ms"][cause] for row in report["ranks"]]


def note(report, code):
    [message] = [found["message"] for found in report["notes"] if found["code"] == code]
    return message
