"""Records real CPU jobs over gloo."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
JOBS = Path(__file__).with_name("jobs")
TRAIN_GPT = ROOT / "examples" / "train_gpt.py"
TINY = "--device cpu --layers 2 --width 64 --heads 2 --seq-len 32 --vocab 128"

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def run(*command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def launch(*jobs, wrapper=()):
    """Each job is its number of ranks, a script and its arguments. Returns what train_gpt.py printed."""
    described = [json.dumps(list(map(str, job))) for job in jobs]
    output = run(*wrapper, sys.executable, JOBS / "launch.py", *described)
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]


def traced_gpt(folder, options):
    return [2, TRAIN_GPT, *f"{TINY} --steps 7 --trace-steps 2 {options}".split(), "--trace", folder]
