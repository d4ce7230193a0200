"""The tap must see a rank's own gradients. Here the "reduction" multiplies them by 1,000."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from mfu_audit.collect.watch.ddp import DdpTap  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
        self.reentrant = reentrant

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.square().sum()


def thousandfold(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer().mul_(1000))
    return future


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_each_gradient_is_read_once_after_accumulation_and_before_reduction(one_rank, reentrant, bucket_view):
    torch.manual_seed(0)
    twin = Model(reentrant)
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(twin), gradient_as_bucket_view=bucket_view)
    ddp.register_comm_hook(None, thousandfold)
    seen = []
    tap = DdpTap(ddp, lambda gradients: seen.extend(float(g.norm()) for g in gradients), keep_order=False)
    for is_sampled in (True, False, True, True):
        first, second = torch.randn(2, 3, 4, requires_grad=True)
        if is_sampled:
            tap.open()
        with ddp.no_sync():
            ddp(first).backward()
        ddp(second).backward()
        tap.close()
        twin(first).backward()
        twin(second).backward()
        own = sorted(float(parameter.grad.norm()) for parameter in twin.parameters())
        assert sorted(seen) == pytest.approx(own if is_sampled else [])
        seen.clear()
        ddp.zero_grad()
        twin.zero_grad()
