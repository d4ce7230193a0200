import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time are Linux's")


def fuzz(count, *arguments):
    """In a process of its own, which takes the caps and any crash of the interpreter."""
    command = [sys.executable, "-m", "tests.fuzzing", "--count", str(count), *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads(done.stdout)
    # Mutations that were all refused, or all harmless, would prove little.
    assert outcomes["report"] > count / 2
    assert outcomes["clear error"] > 0


def test_mutated_traces_give_a_report_or_a_clear_error():
    fuzz(150, "--sets", "megatron-tp2", "cpu-gloo-1of300", "mi250-generic-name")


@pytest.mark.slow
def test_ten_thousand_mutations_of_real_traces(corpus):
    fuzz(10_000)
