"""Two speech models for benchmarks/advice.py --set speech. Never set a constant of mfu-audit on them.

`conformer` transcribes spectrograms with a CTC loss. `codec` predicts the next audio token with gated convolutions.
"""

import argparse
import contextlib
import gc
import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

BINS, HOP, LETTERS, HEAD_DIM = 65, 64, 30, 48
CODES, PAD = 1024, 0
SORTED_BATCHES = 50  # as many as Hugging Face's sampler sorts at a time


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--model", choices=["conformer", "codec"], default="conformer")
    sizes = {"steps": 20, "layers": 2, "width": 144, "batch": 4, "accumulate": 1, "workers": 0}
    for name, default in (sizes | {"frames": 256, "shortest": 16, "longest": 96}).items():
        add(f"--{name}", type=int, default=default)
    add("--echoes", type=int, default=0, help="passes of reverberation over each recording")
    add("--epoch-steps", type=int, default=10_000)
    add("--decodes", type=int, default=0, help="extra forward passes on the last rank")
    add("--edit-distance", type=int, default=0, help="a metric in plain Python, on texts of this length")
    add("--bucket-mb", type=float, default=25)
    add("--pad-to", type=int, default=0, help="default: the longest row of each batch")
    switches = "persistent collect checkpointing unfused-attention unfused-optimizer always-reduce group"
    for name in [*switches.split(), "shard-by-length"]:
        add(f"--{name}", action="store_true")
    return parser.parse_args()


class Recordings(Dataset):
    def __init__(self, args):
        self.args = args

    def __len__(self):
        return self.args.epoch_steps * self.args.batch * self.args.accumulate

    def __getitem__(self, index):
        chance, frames = torch.Generator().manual_seed(index), self.args.frames
        wave = torch.randn(HOP * frames, generator=chance)
        for _ in range(self.args.echoes):
            wave = torch.fft.irfft(torch.fft.rfft(wave) * 0.99)
        spectrum = torch.stft(wave, 2 * HOP, HOP, window=torch.hann_window(2 * HOP), return_complex=True)
        return spectrum[:, :frames].abs().log1p(), torch.randint(1, LETTERS, (frames // 8,), generator=chance)


def feed_forward(width):
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
    )


class Convolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.over_time, self.out = nn.Conv1d(width, width, 7, groups=width), nn.Linear(width, width)

    def forward(self, x):
        past = functional.pad(self.gate(x).mT, (6, 0))
        return self.out(functional.silu(self.over_time(past).mT))


class ConformerBlock(nn.Module):
    def __init__(self, args):
        super().__init__()
        width, self.unfused = args.width, args.unfused_attention
        self.first, self.convolution, self.last = feed_forward(width), Convolution(width), feed_forward(width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)

    def forward(self, x):
        x = x + self.first(x) / 2
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        if self.unfused:
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / HEAD_DIM**0.5
            mixed = torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.convolution(x)
        return x + self.last(x) / 2


class Conformer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.checkpointing = args.checkpointing
        self.stem, self.head = nn.Conv1d(BINS, args.width, 2, 2), nn.Linear(args.width, LETTERS)
        self.blocks = nn.ModuleList(ConformerBlock(args) for _ in range(args.layers))

    def forward(self, spectra):
        x = self.stem(spectra).mT.contiguous()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return self.head(x).log_softmax(-1)


class Codec(nn.Module):
    def __init__(self, args):
        super().__init__()
        width = args.width
        self.embed, self.head = nn.Embedding(CODES, width, padding_idx=PAD), nn.Linear(width, CODES)
        self.blocks = nn.ModuleList(
            part(width) for _ in range(args.layers) for part in (Convolution, feed_forward)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def token_loader(args, rank, ranks):
    """Most clips are short and a few are long, as in speech corpora."""
    chance, size = random.Random(1), args.batch * ranks
    lengths = [
        round(chance.triangular(args.shortest, args.longest, args.shortest))
        for _ in range(SORTED_BATCHES * size)
    ]
    lengths = sorted(lengths) if args.group else lengths
    steps = [lengths[start : start + size] for start in range(0, len(lengths), size)]
    chance.shuffle(steps)
    if args.shard_by_length:
        mine = [sorted(step)[rank * args.batch : (rank + 1) * args.batch] for step in steps]
    else:
        mine = [step[rank::ranks] for step in steps]

    def collate(lengths):
        ids = pad_sequence([torch.randint(1, CODES, (length,)) for length in lengths], batch_first=True)
        return ids.new_zeros(len(ids), max(args.pad_to, ids.shape[1])).slice_scatter(ids, 1, 0, ids.shape[1])

    return DataLoader(mine * 100, batch_size=None, collate_fn=collate)


def loss_of(model, batch, device):
    if isinstance(batch, torch.Tensor):
        ids = batch.to(device)
        return functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten(), ignore_index=PAD)
    spectra, letters = (part.to(device) for part in batch)
    scores = model(spectra).transpose(0, 1)
    rows = len(letters)
    return functional.ctc_loss(scores, letters, [len(scores)] * rows, [letters.shape[1]] * rows)


def edit_distance(one, other):
    row = list(range(len(other) + 1))
    for letter in one:
        above, row = row, [row[0] + 1]
        for at, wanted in enumerate(other):
            row.append(min(row[-1] + 1, above[at + 1] + 1, above[at] + (letter != wanted)))
    return row[-1]


def main():
    args = parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cuda", rank) if args.device == "cuda" else torch.device("cpu")
    torch.manual_seed(0)
    model = alone = (Codec if args.model == "codec" else Conformer)(args).to(device)
    if ranks > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=args.bucket_mb)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=not args.unfused_optimizer)
    if args.model == "codec":
        loader = token_loader(args, rank, ranks)
    else:
        loader = DataLoader(
            Recordings(args), args.batch, num_workers=args.workers, persistent_workers=args.persistent
        )
    batches = (batch for _ in range(args.steps) for batch in loader)
    for _ in range(args.steps):
        for index in range(args.accumulate):
            batch = next(batches)
            reduces = ranks == 1 or args.always_reduce or index == args.accumulate - 1
            with contextlib.nullcontext() if reduces else model.no_sync():
                with torch.no_grad():
                    for _ in range(args.decodes if rank == ranks - 1 else 0):
                        alone(batch[0].to(device)).argmax(-1)
                loss_of(model, batch, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        edit_distance("ab" * (args.edit_distance // 2), "ba" * (args.edit_distance // 2))
        if args.collect:
            gc.collect()
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
