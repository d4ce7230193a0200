"""Runs a training script and times its steps, without mfu-audit: python timed.py SCRIPT [ARGUMENT...]

Rank 0 prints TURN after every tenth step, and one line at the end: STEPS, then for each step the wall clock at its
end and its time in ms.
"""

import json
import os
import runpy
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS_PER_TURN = 10
IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"
ends_s, events = [], []


def mark(*_):
    ends_s.append(time.time())
    if torch.cuda.is_initialized():
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
    if IS_FIRST_RANK and len(ends_s) % STEPS_PER_TURN == 0:
        print("TURN", flush=True)


register_optimizer_step_post_hook(mark)
sys.argv = sys.argv[1:]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
steps_ms = [1000 * (end - start) for start, end in pairwise(ends_s)]
if events:
    torch.cuda.synchronize()
    steps_ms = [start.elapsed_time(end) for start, end in pairwise(events)]
if IS_FIRST_RANK:
    print("STEPS", json.dumps(list(zip(ends_s[1:], steps_ms, strict=True))), flush=True)
