"""Spreads the GPT over the ranks. Each class runs the forward and backward of one batch."""

import argparse
import contextlib
from itertools import pairwise

import torch
import torch.distributed as dist
from gpt import GPT, Block, GPTConfig, language_loss
from torch import Tensor, nn


class WholeModel:
    """Every rank runs every layer: one process, DDP, FSDP or tensor parallelism."""

    def __init__(self, config: GPTConfig, args: argparse.Namespace, device: torch.device) -> None:
        self.args = args
        self.module = WRAPPERS[args.parallel](GPT(config).to(device), args, device)
        self.forward = torch.compile(self.module) if args.compile else self.module

    def run_batch(self, tokens: Tensor, targets: Tensor, is_last: bool) -> Tensor | None:
        reduces = is_last or self.args.sync_every_microbatch
        if self.args.parallel == "fsdp2":
            self.module.set_requires_gradient_sync(reduces)
        holds_back = not reduces and self.args.parallel in ("ddp", "fsdp1")
        with self.module.no_sync() if holds_back else contextlib.nullcontext():
            loss = language_loss(self.forward(tokens), targets)
            (loss / self.args.accumulate).backward()
        return loss.detach()


class Pipeline:
    """Each rank holds one stage, or two under an interleaved schedule."""

    def __init__(self, config: GPTConfig, args: argparse.Namespace, device: torch.device) -> None:
        from torch.distributed import pipelining

        is_looped = args.schedule in ("interleaved", "zero-bubble")
        count = dist.get_world_size() * (2 if is_looped else 1)
        shared_layers = config.layers - args.heavy_last_stage
        if shared_layers < count:
            raise SystemExit(f"{count} stages need --layers {count} or more")
        edges = [shared_layers * index // count for index in range(count)] + [config.layers]
        layers = [range(start, stop) for start, stop in pairwise(edges)]
        mine = range(dist.get_rank(), count, dist.get_world_size())
        self.module = nn.ModuleList(GPT(config, layers[index]).to(device) for index in mine)
        if args.compile:
            for part in self.module:
                part.compile()
        self.stages = [
            pipelining.PipelineStage(part, index, count, device)
            for part, index in zip(self.module, mine, strict=True)
        ]
        schedule = {
            "gpipe": pipelining.ScheduleGPipe,
            "1f1b": pipelining.Schedule1F1B,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
        }[args.schedule]
        self.schedule = schedule(
            self.stages if is_looped else self.stages[0], args.microbatches, loss_fn=language_loss
        )

    def run_batch(self, tokens: Tensor, targets: Tensor, is_last: bool) -> Tensor | None:
        inputs = [tokens] if self.stages[0].is_first else []
        if not self.stages[-1].is_last:
            self.schedule.step(*inputs)
            return None
        losses: list[Tensor] = []
        self.schedule.step(*inputs, target=targets, losses=losses)
        return torch.stack(losses).mean().detach()


def ddp(model: GPT, args: argparse.Namespace, device: torch.device) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=args.bucket_mb)


def fsdp1(model: GPT, args: argparse.Namespace, device: torch.device) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    return FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=device, use_orig_params=True
    )


def fsdp2(model: GPT, args: argparse.Namespace, device: torch.device) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model: GPT, args: argparse.Namespace, device: torch.device) -> nn.Module:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("project", "down")}
    return parallelize_module(model, mesh, plan | {"head": ColwiseParallel(output_layouts=Replicate())})


WRAPPERS = {
    "none": lambda model, args, device: model,
    "ddp": ddp,
    "fsdp1": fsdp1,
    "fsdp2": fsdp2,
    "tp": tensor_parallel,
}
