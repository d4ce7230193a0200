"""Our compute, communication and idle time against Holistic Trace Analysis's. They differ in three ways:

1. HTA measures from the first kernel to the last. We measure the step, so idle time at its edges counts.
2. HTA counts copies with communication, as "non-compute". We count one within the device as compute,
   and one to or from the host as host overhead.
3. HTA rounds each kernel inward to whole microseconds, which turns up to 2 us a kernel into idle time.
"""

import shutil
import sys

import pytest

import mfu_audit
from mfu_audit import AuditError
from tests.drawing import Drawing

pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")

COMPUTE = ["useful", "unrated_compute", "compute_efficiency", "recomputation"]
COLUMNS = ["compute_time(us)", "non_compute_time(us)", "idle_time(us)"]


def theirs_us(audit):
    pytest.importorskip("hta", reason="the cross-check needs the extra `hta`")
    return audit.to_hta().get_temporal_breakdown(visualize=False).set_index("rank")[COLUMNS]


def ours_us(audit, rank):
    """Our segments, regrouped for differences 1 and 2."""
    rows = audit.segments.query("rank == @rank")
    is_copy = rows["detail"] == "copy"
    is_idle = (rows["cause"] == "host_overhead") & ~is_copy
    is_compute = rows["cause"].isin(COMPUTE) & ~is_copy
    is_inside = (~is_idle).cummax() & (~is_idle)[::-1].cummax()
    dur_us = (rows["end_ns"] - rows["start_ns"]) / 1000
    return [dur_us[mask].sum() for mask in (is_compute, ~is_compute & ~is_idle, is_idle & is_inside)]


def test_each_difference_on_a_drawing(tmp_path):
    """| idle 5 | matmul 4 | device copy 1 | idle 2 | all-reduce 3 | host copy 1 | add 0.9995 | idle 3.0005 |"""
    drawing = Drawing(0, 1).step(1, 0, 20).matmul(5, 9)
    copy = {"category": "gpu_memcpy", "call": "cudaMemcpyAsync", "op": "aten::copy_"}
    drawing.kernel(9, 10, "Memcpy DtoD (Device -> Device)", **copy).collective(12, 15)
    drawing.kernel(15, 16, "Memcpy HtoD (Pinned -> Device)", **copy).kernel(16, 16.9995)
    audit = mfu_audit.analyze(drawing.save(tmp_path / "trace.json"))
    ledger_ms = audit.ledger["ms"]
    ours_ms = [ledger_ms[COMPUTE].sum(), ledger_ms["exposed_communication"], ledger_ms["host_overhead"]]
    assert ours_ms == pytest.approx([4 + 1 + 0.9995, 3, 5 + 2 + 1 + 3.0005])
    assert ours_us(audit, 0) == pytest.approx([4999.5, 5000, 2000])
    assert theirs_us(audit).loc[0].tolist() == [4999, 5000, 2000]


def test_a_real_trace_in_whole_microseconds_agrees_exactly(corpus, tmp_path):
    for path in sorted((corpus / "megatron-tp8-forward").glob("*.gz"))[:2]:
        shutil.copy(path, tmp_path)
    audit = mfu_audit.analyze(tmp_path, jobs=1)
    theirs = theirs_us(audit)
    for rank in (0, 1):
        assert ours_us(audit, rank) == pytest.approx(theirs.loc[rank].tolist(), abs=0.01)


def test_a_real_trace_in_nanoseconds_agrees_but_for_the_rounding(corpus):
    audit = mfu_audit.analyze(corpus / "megatron-tp2", jobs=1)
    theirs = theirs_us(audit)
    kernels = audit.ops["calls"].sum() + audit.collectives["calls"].sum()
    for rank in (0, 1):
        compute, other, idle = ours_us(audit, rank) - theirs.loc[rank]
        assert compute > 0 and other > 0 and compute + other < 2 * kernels
        assert compute + other + idle == pytest.approx(0, abs=2)


def test_to_hta_says_why_it_cannot_open(tmp_path, late_traces, monkeypatch):
    cpu = Drawing(device=None).step(1, 0, 5).op("aten::add", 1, 2).save(tmp_path / "trace.json")
    with pytest.raises(AuditError, match="GPU traces only"):
        mfu_audit.analyze(cpu).to_hta()
    monkeypatch.setitem(sys.modules, "hta.trace_analysis", None)
    with pytest.raises(AuditError, match="pip install traceinsight"):
        mfu_audit.analyze(late_traces, jobs=1).to_hta()
