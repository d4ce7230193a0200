"""Faults planted in real CPU runs over gloo.

Planted delays are sleeps, which a busy machine can only lengthen; all else is asserted by cause, not by time.
"""

import importlib.util
import sys

import pytest

import mfu_audit
from tests.drawing import detail_ms, note_codes
from tests.ledger.checks import assert_conserved, by_rank
from tests.ledger.recording import JOBS, TINY, TRAIN_GPT, launch, needs_torch, run, traced_gpt

pytestmark = needs_torch

DELAY_MS = 200
CHECKPOINTED = ("reentrant", "non-reentrant", "selective")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
VARIANTS = {
    "slow-loader": f"--parallel ddp --slow-loader-ms {DELAY_MS} --slow-loader-rank 0",
    "slow-rank": f"--parallel ddp --slow-rank-ms {DELAY_MS}",
    "frozen": "--parallel ddp --freeze",
    "fsdp1": "--parallel fsdp1",
    "fsdp2": "--parallel fsdp2",
    "tp": "--parallel tp",
    **{name: f"--parallel ddp --checkpointing {name}" for name in CHECKPOINTED},
    **{name: f"--parallel pp --layers 4 --microbatches 2 --schedule {name}" for name in SCHEDULES},
}


def job_flops(report):
    return report["model_flops_per_rank"] * report["world_size"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    mesh = [4, JOBS / "mesh.py", folder / "mesh", 4 * 2 * 2 * 128**3]
    return folder, launch(mesh, *(traced_gpt(folder / name, options) for name, options in VARIANTS.items()))


@pytest.fixture(scope="module")
def recorded(launched):
    """Each variant's audit, and its FLOPs by formula."""
    folder, results = launched
    return {
        name: (mfu_audit.analyze(folder / name, jobs=1, peak_tflops=1), result["model_flops"])
        for name, result in zip(VARIANTS, results, strict=True)
    }


@pytest.mark.parametrize("name", VARIANTS)
def test_flops_are_the_formulas_and_only_planted_causes_show(recorded, name):
    audit, formula = recorded[name]
    report = audit.to_dict()
    assert_conserved(audit)
    assert job_flops(report) == pytest.approx(formula, rel=0.01)
    assert (report["ledger_ms"]["recomputation"] > 0) == (name in CHECKPOINTED)
    assert (report["ledger_ms"]["pipeline_bubble"] > 0) == (name in SCHEDULES)
    assert (report["unknown_causes"], report["ledger_ms"]["unrated_compute"]) == ([], 0)
    assert "unmatched-collectives" not in note_codes(report)


def test_frozen_weights_cost_less(recorded):
    assert job_flops(recorded["frozen"][0].to_dict()) < 0.85 * job_flops(recorded["slow-rank"][0].to_dict())


def test_a_slow_loader_is_its_ranks_host_overhead_and_the_others_wait(recorded):
    report = recorded["slow-loader"][0].to_dict()
    assert detail_ms(report, "host_overhead", "dataloader") >= DELAY_MS / 2
    assert by_rank(report, "host_overhead")[0] >= DELAY_MS
    assert detail_ms(report, "straggler_wait", "rank 0") > 0.5 * DELAY_MS / 2


def test_a_slow_rank_is_waited_for(recorded):
    report = recorded["slow-rank"][0].to_dict()
    assert by_rank(report, "host_overhead")[1] >= DELAY_MS
    assert by_rank(report, "straggler_wait")[0] > 0.5 * DELAY_MS
    assert detail_ms(report, "straggler_wait", "rank 1") > detail_ms(report, "straggler_wait", "rank 0")


def test_recomputation_raises_the_executed_flops_alone(recorded):
    extra = {name: recorded[name][0].hfu / recorded[name][0].mfu - 1 for name in CHECKPOINTED}
    # A block's forward is a third of its FLOPs. Early stopping saves its last matmul, and the cache all four.
    assert 1 / 3 > extra["reentrant"] > 0.3 > extra["non-reentrant"] > 0.15 > extra["selective"] > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("frozen", {"DP all_reduce"}),
        ("fsdp1", {"FSDP all_gather", "FSDP reduce_scatter"}),
        ("fsdp2", {"FSDP all_gather", "FSDP reduce_scatter"}),
        ("tp", {"TP all_reduce", "TP all_gather"}),
        *((name, {"PP send", "PP recv"}) for name in SCHEDULES),
    ],
)
def test_communication_by_group_and_operation(recorded, name, expected):
    rows = recorded[name][0].collectives
    assert set(rows.role + " " + rows.operation) == expected
    assert (rows.bytes > 0).all()
    assert (rows.bus_gb_s > 0).all()


@pytest.mark.slow
def test_checkpointing_under_inductor_leaves_the_model_flops_unchanged(tmp_path):
    options = "--parallel ddp --compile --checkpointing non-reentrant"
    [result] = launch(traced_gpt(tmp_path, options))
    report = mfu_audit.analyze(tmp_path, jobs=1).to_dict()
    assert job_flops(report) == pytest.approx(result["model_flops"], rel=0.01)
    assert report["ledger_ms"]["recomputation"] > 0
    assert "recomputation-unknown" in note_codes(report)


def test_the_collectors_groups_tell_the_dimensions_of_a_mesh_apart(launched):
    audit = mfu_audit.analyze(launched[0] / "mesh", jobs=1)
    assert_conserved(audit)
    report = audit.to_dict()
    assert {(row["role"], row["group_size"], row["calls"]) for row in report["collectives"]} == {
        ("TP", 2, 1),
        ("DP", 2, 1),
    }
    assert not note_codes(report) & {"unmatched-collectives", "no-groups", "flops-disagree", "unknown-peak"}
    assert (report["flops_source"], report["device"]["peak_source"]) == ("given", "measured")
    assert audit.ranks.caused_wait_ms.idxmax() == audit.ranks.straggler_wait_ms.idxmin() == 3
    assert detail_ms(report, "host_overhead", "dataloader") >= 20
    assert detail_ms(report, "host_overhead", "gc") > 0
    assert report["unprofiled_step_ms"] >= 200


def test_an_unedited_pipeline_under_the_collector(tmp_path):
    options = f"{TINY} --steps 8 --parallel pp --checkpointing non-reentrant --save-every 1".split()
    wrapper = [
        sys.executable,
        "-m",
        "mfu_audit",
        "profile",
        "--out",
        tmp_path,
        "--skip",
        3,
        "--steps",
        2,
        "--",
    ]
    [result] = launch([2, TRAIN_GPT, *options, "--save-dir", tmp_path / "saved"], wrapper=wrapper)
    audit = mfu_audit.analyze(tmp_path, jobs=1)
    assert_conserved(audit)
    report = audit.to_dict()
    assert job_flops(report) == pytest.approx(result["model_flops"], rel=0.01)
    assert list(audit.ranks.stage) == [0, 1]
    assert 0 < report["mfu"] < report["hfu"] < 1
    assert report["ledger_ms"]["pipeline_bubble"] > 0
    assert detail_ms(report, "host_overhead", "checkpoint") > 0
    assert detail_ms(report, "compute_efficiency", "contention") == 0


def test_lightnings_own_profiler(tmp_path):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("needs lightning")
    run(sys.executable, JOBS / "lightning_fit.py", tmp_path)
    report = mfu_audit.analyze(tmp_path).to_dict()
    # Forward and the weight's gradient; the input needs none.
    assert report["model_flops_per_rank"] == pytest.approx(2 * 2 * 64 * 256 * 128)
    assert detail_ms(report, "host_overhead", "dataloader") > 0
    assert detail_ms(report, "compute_efficiency", "optimizer") > 0
