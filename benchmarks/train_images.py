"""Two image classifiers for the advice benchmark: a vision transformer, and a convolutional U-Net.

They share nothing with the example GPT, and all of their work is real compute.
"""

import argparse
import contextlib
import gc
import os
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader, Dataset

PATCH, CLASSES = 4, 100


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu")
    add("--model", choices=["vit", "unet"], default="vit")
    sizes = {"steps": 20, "layers": 3, "width": 192, "image": 32, "batch": 8, "accumulate": 1, "workers": 0}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default)
    add("--blur", type=int, default=0, help="passes of augmentation over each image")
    add("--epoch-steps", type=int, default=10_000)
    add("--probes", type=int, default=0, help="extra forward passes on the last rank")
    add("--metric-rounds", type=int, default=0, help="a metric in plain Python")
    add("--bucket-mb", type=float, default=25)
    add("--checkpointing", choices=["none", "full", "selective"], default="none")
    for name in ("persistent", "collect", "unfused-attention", "unfused-optimizer", "always-reduce"):
        add(f"--{name}", action="store_true")
    return parser.parse_args()


class Images(Dataset):
    def __init__(self, args):
        self.args = args

    def __len__(self):
        return self.args.epoch_steps * self.args.batch * self.args.accumulate

    def __getitem__(self, index):
        image = torch.rand(3, 96, 96, generator=torch.Generator().manual_seed(index))
        for _ in range(self.args.blur):
            image = F.avg_pool2d(image, 5, 1, 2)
        return F.interpolate(image[None], self.args.image)[0], index % CLASSES


class Layer(nn.Module):
    def __init__(self, args):
        super().__init__()
        width, self.unfused = args.width, args.unfused_attention
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        if self.unfused:
            mixed = (q @ k.transpose(-1, -2) / 32**0.5).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Transformer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.checkpointing = args.checkpointing
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, args.width, PATCH, PATCH)
        )
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.layers))
        self.head = nn.Linear(args.width, CLASSES)

    def forward(self, images):
        x = self.stem(images).flatten(2).transpose(1, 2).contiguous()
        for layer in self.layers:
            x = call(layer, x, self.checkpointing)
        return self.head(x.mean(1))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        halves = [
            (nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)
        ]
        self.body = nn.Sequential(*halves[0], *halves[1])

    def forward(self, x):
        return x + self.body(x)


class UNet(nn.Module):
    """Residual convolutions at two resolutions, with attention over the pixels at the lower one."""

    def __init__(self, args):
        super().__init__()
        self.checkpointing, self.unfused, width = args.checkpointing, args.unfused_attention, args.width
        self.stem, self.head = nn.Conv2d(3, width, 2, 2), nn.Linear(width, CLASSES)
        self.down, self.up = (nn.ModuleList(Residual(width) for _ in range(args.layers)) for _ in range(2))
        self.qkv = nn.Conv2d(width, 3 * width, 1)

    def attend(self, x):
        q, k, v = self.qkv(x).flatten(2).unflatten(1, (3, -1, 16)).permute(1, 0, 2, 4, 3).contiguous()
        if self.unfused:
            mixed = torch.matmul(F.softmax(torch.matmul(q, k.mT) * 0.25, -1), v)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        return x + mixed.mT.reshape(x.shape)

    def forward(self, images):
        x = self.stem(images)
        for block in self.down:
            x = call(block, x, self.checkpointing)
        x = x + F.interpolate(self.attend(F.avg_pool2d(x, 2)), scale_factor=2)
        for block in self.up:
            x = call(block, x, self.checkpointing)
        return self.head(x.mean((2, 3)))


def call(block, x, checkpointing):
    if checkpointing == "none":
        return block(x)
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.convolution.default]
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, kept)}
    return checkpoint(block, x, use_reentrant=False, **selective if checkpointing == "selective" else {})


def main():
    args, ranks = parse_args(), int(os.environ.get("WORLD_SIZE", 1))
    device = (
        torch.device(args.device, int(os.environ.get("LOCAL_RANK", 0))) if args.device == "cuda" else "cpu"
    )
    torch.manual_seed(0)
    model = classifier = (UNet if args.model == "unet" else Transformer)(args).to(device)
    if ranks > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=args.bucket_mb)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=not args.unfused_optimizer)
    loader = DataLoader(
        Images(args), args.batch, num_workers=args.workers, persistent_workers=args.persistent
    )
    batches = (batch for _ in range(args.steps) for batch in loader)
    for _ in range(args.steps):
        for index in range(args.accumulate):
            images, labels = (part.to(device) for part in next(batches))
            reduces = ranks == 1 or args.always_reduce or index == args.accumulate - 1
            with contextlib.nullcontext() if reduces else model.no_sync():
                if ranks > 1 and dist.get_rank() == ranks - 1:
                    with torch.no_grad():
                        for _ in range(args.probes):
                            classifier(images)
                F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        sum(number * number % 7 for number in range(args.metric_rounds))
        if args.collect:
            gc.collect()
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
