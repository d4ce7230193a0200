"""Real jobs under `watch`, with planted faults."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mfu_audit.run.fingerprints import compare_fingerprints
from mfu_audit.run.history import build_history
from mfu_audit.run.steplog import read_step_logs
from tests.run.cli import AUDIT, call, launch, torchrun

pytest.importorskip("torch")
JOB = Path(__file__).with_name("job.py")

# The gradient is [3, 4] at every step, so its norm is 5.
ALONE = """
import sys, time, torch
weight = torch.nn.Parameter(torch.zeros(2))
optimizer = torch.optim.SGD([weight], lr=1)
def step():
    (weight * torch.tensor([3.0, 4.0])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def watch(folder, job_flags, *flags):
    folder.mkdir()
    done = launch(
        *AUDIT, "watch", "--out", folder, *flags, "--", sys.executable, JOB, folder, *job_flags.split()
    )
    assert done.returncode == ("--end" in job_flags), done.stderr
    return folder


def failures(history):
    return [(failure.kind, failure.rank) for failure in history.failures]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    faults = "--steps 25 --sleep 0.3 --slow-from 6 --spike-at 20 --save-at 22 --end oom"
    return build_history(watch(tmp_path_factory.mktemp("faulty") / "logs", faults))


def test_a_rank_20_percent_slower_is_named_within_20_steps(faulty):
    (slow,) = faulty.slow_ranks
    assert slow.rank == 1 and slow.detected_step - 5 <= 20
    assert slow.slowdown == pytest.approx(0.2, abs=0.08)


def test_a_large_corruption_is_named_by_its_norm(faulty):
    assert [(suspect.ranks, suspect.steps) for suspect in faulty.corruption_suspects] == [((0,), (20,))]


def test_running_out_of_memory_loses_the_steps_since_the_save(faulty):
    assert failures(faulty) == [("out_of_memory", 1)]
    assert (faulty.checkpointing.saves, faulty.last_step, faulty.lost_steps) == (1, 25, 3)


@pytest.mark.parametrize(
    "job",
    ["", *(pytest.param(job, marks=pytest.mark.slow) for job in ("--parallel fsdp2", "--bf16"))],
)
def test_one_flipped_bit_is_named_by_the_replay(tmp_path, job):
    clean = watch(tmp_path / "clean", job, "--fingerprint")
    result = compare_fingerprints(clean, watch(tmp_path / "flipped", f"{job} --flip-at 7", "--fingerprint"))
    assert (result.verdict, result.first_step, [one.rank for one in result.ranks]) == ("different", 7, [1])
    assert result.steps_compared == 10 and build_history(clean).attempts[0].outcome == "finished"


def test_one_process_keeps_its_output_and_status_when_it_catches_its_own_error(tmp_path):
    script = (
        ALONE + "for _ in range(6): step()\nprint(weight.tolist())\ntry: 1 / 0\nexcept Exception: sys.exit(7)"
    )
    done = launch(*AUDIT, "watch", "--norm-every=3", sys.executable, "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "[-18.0, -24.0]\n")
    assert done.stderr.endswith("mfu-audit history step-logs\n")
    (process,) = read_step_logs(tmp_path / "step-logs").processes
    assert (process.steps, process.grad_steps.tolist(), process.grad_norms.tolist()) == (6, [3, 6], [5, 5])
    (failure,) = build_history(tmp_path / "step-logs").failures
    assert (failure.kind, failure.evidence) == ("user_error", "ZeroDivisionError: division by zero")


def test_a_command_that_cannot_be_watched_says_why(tmp_path, monkeypatch, capfd):
    code, _, err = call(monkeypatch, capfd, "watch", "--out", tmp_path, "--", "sh", "-c", "exit 3")
    assert code == 3 and "never loaded" in err
    code, _, err = call(monkeypatch, capfd, "history", tmp_path)
    assert code == 2 and "no rank took an optimizer step" in err
    code, _, err = call(monkeypatch, capfd, "watch", "--out", tmp_path, "--", tmp_path / "absent")
    assert code == 2 and "cannot run" in err
    code, _, err = call(monkeypatch, capfd, "watch", "--out", JOB, "--", "true")
    assert code == 2 and "cannot make the folder" in err


@pytest.mark.slow
def test_ten_healthy_runs_raise_no_alarm(tmp_path):
    for seed in range(10):
        history = build_history(watch(tmp_path / str(seed), f"--steps 60 --sleep 0.1 --seed {seed}"))
        assert (history.failures, history.slow_ranks, history.corruption_suspects) == ((), (), ())
        assert history.pauses is None and history.last_step == 60


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["--parallel fsdp2 --spike-at 20", "--accumulate 3 --spike-at 20", "--compile"]
)
def test_waits_and_norms_in_other_kinds_of_job(tmp_path, job):
    history = build_history(watch(tmp_path / "logs", f"--steps 21 --sleep 0.3 --slow-from 1 {job}"))
    assert [slow.rank for slow in history.slow_ranks] == [1]
    assert [suspect.ranks for suspect in history.corruption_suspects] == [(0,)] * ("spike" in job)
    assert {note.code for note in history.notes} == {"no-checkpoints"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "kind"), [("kill", "preemption"), ("hang", "collective_timeout"), ("bug", "user_error")]
)
def test_each_way_to_die(tmp_path, end, kind):
    assert failures(build_history(watch(tmp_path / "logs", f"--end {end}"))) == [(kind, 1)]


@pytest.mark.slow
def test_sigterm_ends_torchrun_and_is_a_preemption(tmp_path):
    (tmp_path / "job.py").write_text(ALONE + "for _ in range(6000): step(); time.sleep(0.05)")
    command = [*AUDIT, "watch", "--out", tmp_path, "--", *torchrun(), tmp_path / "job.py"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while len(list(tmp_path.glob("rank*"))) < 2 and job.poll() is None:
            time.sleep(0.1)
        os.kill(job.pid, signal.SIGTERM)
    assert failures(build_history(tmp_path)) == [("preemption", None)]


@pytest.mark.slow
def test_a_restart_by_hand_with_a_threaded_save_and_no_step_count(tmp_path):
    script = ALONE + (
        "import os, threading\n"
        "done = torch.load('at.pt')['step'] if os.path.exists('at.pt') else 0\n"
        "for number in range(done + 1, 13):\n"
        "    step()\n"
        "    if number % 5 == 0:\n"
        "        saver = threading.Thread(target=torch.save, args=({'step': number}, 'at.pt'))\n"
        "        saver.start(); saver.join()\n"
        "    if number == 9 and not done: os.kill(os.getpid(), 9)\n"
    )
    codes = [
        launch(*AUDIT, "watch", "--", sys.executable, "-c", script, cwd=tmp_path).returncode for _ in "12"
    ]
    report = json.loads(launch(*AUDIT, "history", "step-logs", "--json", "-", cwd=tmp_path).stdout)
    assert codes == [-9, 0] and report["attempts"][1]["resume_basis"] == "checkpoint"
    assert (report["lost_steps"], report["last_step"], report["failures"][0]["kind"]) == (4, 12, "preemption")


@pytest.mark.slow
def test_a_log_that_cannot_be_written_does_the_job_no_harm(tmp_path):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))\n"
    script = ALONE + full_disk + "for _ in range(50): step()\nprint(weight.tolist())"
    done = launch(*AUDIT, "watch", "--", sys.executable, "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "[-150.0, -200.0]\n")
    assert done.stderr.count("could not write the step log") == 1
    assert 0 < build_history(tmp_path / "step-logs").last_step < 50
