"""The real frameworks, two of them with distilgpt2 from the hub. They need the extra `test-slow`."""

import importlib.util
import re
import sys

import pytest

from tests.collect.helpers import JOBS, PROFILE, environment, free_port, recordings, report, run

pytestmark = pytest.mark.slow

# distilgpt2 has 6 layers of width 768 and 50,257 tokens; a step is 2 sequences of 32 on each rank.
FLOPS_PER_RANK = 2 * 32 * (6 * (6 * 12 * 768**2 + 768 * 50257) + 6 * 6 * 32 * 768)


def needs(*packages):
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def record(tmp_path, *job):
    """Runs the job with and without the collector, and returns the recordings."""
    env = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    plain = run(*job, tmp_path / "plain", env=env)
    done = run(*PROFILE, "--out", tmp_path / "out", "--skip", 4, "--", *job, tmp_path / "recorded", env=env)
    assert (plain.returncode, done.returncode) == (0, 0), done.stderr
    assert "mfu-audit: could not" not in done.stderr
    assert re.search(r"weights \w{64}", done.stdout)[0] in plain.stdout
    return recordings(tmp_path / "out")


def assert_reported(tmp_path, ranks):
    audit = report(tmp_path / "out")
    assert (audit["ranks_seen"], audit["steps"]) == (ranks, [4])
    assert audit["model_flops_per_rank"] == pytest.approx(FLOPS_PER_RANK, rel=0.01)


@needs("transformers", "accelerate")
def test_trainer_under_accelerate_launch(tmp_path):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1]
    [one] = record(tmp_path, *launcher, JOBS / "hf_trainer.py")
    assert one.side["frameworks"] == ["accelerate", "transformers"]
    assert len(one.spans("Optimizer.step#", step=4)) == 1
    assert len(one.spans("mfu_audit::recompute", step=4)) == 2 * 6
    assert one.spans("mfu_audit::clip_grad", step=4)
    assert one.spans("mfu_audit::checkpoint", step=4)
    assert_reported(tmp_path, ranks=1)


@needs("transformers", "lightning")
def test_lightning_with_ddp(tmp_path):
    ranks = record(tmp_path, sys.executable, JOBS / "lightning_fit.py")
    assert [(one.side["rank"], one.side["steps"]) for one in ranks] == [(0, [4]), (1, [4])]
    for one in ranks:
        assert "lightning" in one.side["frameworks"]
        assert len(one.spans("DistributedDataParallel.forward", step=4)) == 2
        assert len(one.spans("Optimizer.step#", step=4)) == 1
    assert_reported(tmp_path, ranks=2)


@needs("deepspeed")
def test_zero_under_the_deepspeed_launcher(tmp_path):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators", 2]
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    ranks = record(tmp_path, *launcher, *address, JOBS / "deepspeed_zero.py")
    assert [(one.side["rank"], one.side["steps"]) for one in ranks] == [(0, [4]), (1, [4])]
    # Two micro-batches of four forward and seven backward matmuls: the input needs no gradient.
    assert report(tmp_path / "out")["model_flops_per_rank"] == pytest.approx(2 * 11 * 2 * 64 * 512**2)
