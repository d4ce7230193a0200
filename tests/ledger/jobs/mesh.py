"""Four ranks as a 2 x 2 mesh, recorded by the collector. Rank 3 is late for its tensor-parallel peer.

Both dimensions reduce tensors of one size, so only the groups tell their collectives apart.
"""

import gc
import sys
import time

import torch
import torch.distributed as dist

import mfu_audit

dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
layer = torch.nn.Linear(128, 128, bias=False)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)


def slow_batches():
    for _ in range(12):
        time.sleep(0.02)
        yield torch.ones(128, 128)


with mfu_audit.profile(sys.argv[1], skip=3, steps=3, model_flops=float(sys.argv[2])) as recorder:
    for batch in recorder.batches(slow_batches()):
        gc.collect(0)
        if dist.get_rank() == 3:
            time.sleep(0.2)
        output = layer(batch)
        dist.all_reduce(output.detach(), group=mesh.get_group("tp"))
        output.sum().backward()
        dist.all_reduce(layer.weight.grad, group=mesh.get_group("dp"))
        optimizer.step()
        optimizer.zero_grad()
        recorder.step()
dist.destroy_process_group()
