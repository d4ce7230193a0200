"""A step's edge comes once, after its last update, whatever the loop looks like."""

import json
import random
import sys

import pytest

pytest.importorskip("torch")

from mfu_audit.collect.steps import PATIENCE, StepCounter
from tests.collect.helpers import JOBS, run

EXACT = [1, "end", 2, "end", 3, "end", 4, "end"]
# No one can know that a second optimizer will follow, so the first edge is early.
EXACT_FROM_SECOND = [1, "end, changed since the edge", *EXACT[2:]]
LOOPS = {
    "accumulation": EXACT,
    "closure": EXACT,
    "overflow": EXACT,
    "compiled": EXACT,
    "deepspeed_like": EXACT,
    "new_optimizer_each_step": EXACT,
    "two_optimizers": EXACT_FROM_SECOND,
    "adversarial": EXACT_FROM_SECOND,
    "one_group_at_a_time": EXACT_FROM_SECOND,
    "subclass": [item for step in (1, 2, 3, 4) for item in ("work", step, "end")],
    "in_backward": ["end, changed since the edge", *EXACT[2:]],
}


@pytest.fixture(scope="module")
def logs():
    done = run(sys.executable, JOBS / "step_edges.py", *LOOPS)
    assert "Traceback" not in done.stderr
    assert "mfu-audit:" not in done.stderr
    return {name: log for line in done.stdout.splitlines() for name, log in json.loads(line).items()}


@pytest.mark.parametrize("loop", LOOPS)
def test_edges(logs, loop):
    assert logs[loop] == LOOPS[loop]


@pytest.mark.parametrize("seed", range(20))
def test_ranks_with_different_optimizers_count_alike(seed):
    optimizers = range(random.Random(seed).randint(1, 40))
    counter = StepCounter()
    for step in range(1, 6):
        edges = [optimizer for optimizer in optimizers if counter.ends_step(optimizer)]
        assert counter.steps == step
        assert edges == [optimizers[0] if step == 1 else optimizers[-1]]


def test_the_count_catches_up_when_the_last_optimizer_retires():
    counter = StepCounter()
    for optimizer in "ab" * 3 + "a" * (PATIENCE + 1):
        counter.ends_step(optimizer)
    assert counter.steps == 3 + PATIENCE + 1
    assert counter.ends_step("a")
