"""Runs scripts one after another on forked ranks, so that torch is imported only once.

Each argument is a JSON list: the number of ranks, a script and its arguments.
"""

import gc
import json
import multiprocessing
import os
import runpy
import socket
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch._dynamo
import torch._inductor.config
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_rank(rank, port, world_size, script, *arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=world_size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.argv[:], sys.path[0] = [script, *arguments], str(Path(script).parent)
    # On a busy machine a rank can hang while it tears gloo down. A forked process ends without that.
    torch.distributed.destroy_process_group = lambda: None
    runpy.run_path(script, run_name="__main__")


gc.freeze()  # or each rank's collections would walk all of torch
for job in map(json.loads, sys.argv[1:]):
    fork, port = multiprocessing.get_context("fork"), free_port()
    ranks = [
        fork.Process(target=run_rank, args=(rank, port, *job), daemon=True) for rank in range(int(job[0]))
    ]
    for rank in ranks:
        rank.start()
    while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        if any(rank.exitcode for rank in ranks) or not wait(running, 300):
            break
    if any(rank.exitcode != 0 for rank in ranks):
        sys.exit(f"{job} ended with {[rank.exitcode for rank in ranks]}")
