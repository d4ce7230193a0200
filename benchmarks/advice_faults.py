"""The faults that benchmarks/advice.py plants, and the flags that fix them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

GPT = Path(__file__).parents[1] / "examples" / "train_gpt.py"
IMAGES, TEXT, SPEECH = (Path(__file__).with_name(f"train_{name}.py") for name in ("images", "text", "speech"))
CUDA_MODELS = {
    SPEECH: "--layers 12 --width 768 --batch 32",
    TEXT: "--layers 12 --width 1024 --batch 128",
    GPT: "--layers 12 --width 1024 --heads 16 --seq-len 1024 --vocab 50304 --batch 8",
    IMAGES: "--layers 12 --width 768 --image 64 --batch 32",
}


@dataclass(frozen=True)
class Fault:
    name: str
    rule: str
    planted: str
    # The flags that replace `planted`. `{}` takes the value of the finding's action.
    fixed: str = ""
    job: str = ""
    # Sizes at which a CPU shows the fault; None where it cannot. On CUDA, CUDA_MODELS replaces them.
    cpu_model: str | None = "--layers 2"
    ranks: int = 1
    # In place of `fixed`, if the finding says to turn checkpointing off.
    fixed_if_off: str = ""
    script: Path = GPT


DDP = "--parallel ddp"
# Where the gain is a difference between two ranks' compute, a shared machine's noise would drown it.
SLEEPING = "--width 32 --seq-len 16 --sleep-ms 2"
GPT_FAULTS = [
    Fault(
        "loader sleeps",
        "dataloader-stall",
        "--slow-loader-ms 100",
        "--slow-loader-ms 100 --workers {}",
    ),
    Fault(
        "loader computes",
        "dataloader-stall",
        "--slow-loader-ms 40",
        "--slow-loader-ms 40 --workers {}",
        "--slow-loader-by work",
    ),
    Fault("rank sleeps", "slow-rank", "--slow-rank-ms 80", job=DDP, cpu_model=SLEEPING, ranks=2),
    Fault("rank computes", "slow-rank", "--slow-rank-ms 200 --slow-rank-by work", job=DDP, ranks=2),
    Fault("garbage collection", "gc-pause", "--gc-every 1"),
    Fault(
        "full checkpointing",
        "full-recompute",
        "--checkpointing reentrant",
        "--checkpointing selective",
        cpu_model="--layers 2 --width 768 --seq-len 64 --batch 2",
    ),
    Fault(
        "unfused attention",
        "unfused-attention",
        "--unfused-attention",
        cpu_model="--layers 2 --width 128 --seq-len 1024 --batch 1",
    ),
    Fault(
        "unfused optimizer",
        "unfused-optimizer",
        "--unfused-optimizer",
        cpu_model="--layers 2 --width 768 --seq-len 16 --batch 1",
    ),
    Fault(
        "tiny buckets",
        "small-buckets",
        "--bucket-mb 0.0001",
        "--bucket-mb {}",
        DDP,
        "--layers 16 --width 32 --seq-len 16 --batch 1",
        ranks=2,
    ),
    Fault(
        "reduce every micro-batch",
        "sync-every-microbatch",
        "--sync-every-microbatch",
        job=f"{DDP} --accumulate 4",
        cpu_model="--layers 2 --width 512 --seq-len 16 --batch 1",
        ranks=2,
    ),
    Fault(
        "one micro-batch",
        "few-microbatches",
        "--microbatches 1",
        "--microbatches {}",
        "--parallel pp --schedule gpipe --batch 8",
        SLEEPING,
        ranks=2,
    ),
    Fault(
        "heavy last stage",
        "stage-imbalance",
        "--layers 2 --heavy-last-stage 4",
        "--layers 6",
        job="--parallel pp --batch 8 --microbatches 8",
        cpu_model=SLEEPING,
        ranks=2,
    ),
    Fault("fp32", "fp32-matmul", "--dtype fp32", cpu_model=None),
    Fault("odd vocabulary", "gemm-alignment", "--vocab 50257", "--vocab {}", cpu_model=None),
    Fault("eager elementwise", "unfused-elementwise", "", "--compile", cpu_model=None),
    Fault("syncs", "host-sync", "--item-syncs", job="--compile", cpu_model=None),
]

vit = partial(Fault, script=IMAGES, cpu_model="")
VIT_FAULTS = [
    vit("augmentation", "dataloader-stall", "--blur 12", "--blur 12 --workers {}"),
    vit("short epochs", "dataloader-stall", "", "--persistent", "--workers 1 --epoch-steps 3 --batch 2"),
    vit("rank probes", "slow-rank", "--probes 2", ranks=2),
    vit("garbage collection", "gc-pause", "--collect"),
    vit("metric in Python", "python-stall", "--metric-rounds 1000000"),
    vit(
        "full checkpointing",
        "full-recompute",
        "--checkpointing full",
        "--checkpointing selective",
        cpu_model="--width 384",
    ),
    vit(
        "unfused attention",
        "unfused-attention",
        "--unfused-attention",
        cpu_model="--width 96 --image 128 --batch 2",
    ),
    vit(
        "unfused optimizer",
        "unfused-optimizer",
        "--unfused-optimizer",
        cpu_model="--width 576 --image 16 --batch 1",
    ),
    vit(
        "tiny buckets",
        "small-buckets",
        "--bucket-mb 0.0001",
        "--bucket-mb {}",
        cpu_model="--layers 12 --width 64 --image 16 --batch 2",
        ranks=2,
    ),
    vit(
        "reduce every micro-batch",
        "sync-every-microbatch",
        "--always-reduce",
        job="--accumulate 3",
        cpu_model="--width 384 --image 16 --batch 2",
        ranks=2,
    ),
]
# The same faults in another architecture.
UNET_SIZES = {
    "augmentation": "--layers 2 --width 48 --batch 12",
    "short epochs": "--layers 1 --width 64",
    "rank probes": "--layers 2 --width 64",
    "garbage collection": "--layers 2 --width 48",
    "metric in Python": "--layers 2 --width 64",
    "full checkpointing": "--layers 3 --width 64",
    "unfused attention": "--layers 1 --width 32 --image 160 --batch 2",
    "unfused optimizer": "--layers 3 --width 256 --image 8 --batch 1",
    "tiny buckets": "--layers 6 --width 16 --image 16 --batch 2",
    "reduce every micro-batch": "--layers 2 --width 256 --image 8 --batch 1",
}
UNET_FAULTS = [
    replace(fault, job=f"--model unet {fault.job}", cpu_model=UNET_SIZES[fault.name]) for fault in VIT_FAULTS
]
text = partial(Fault, script=TEXT, cpu_model="")
TEXT_FAULTS = [
    text(
        "checkpointed encoder",
        "full-recompute",
        "--checkpointing",
        job="--shortest 96 --longest 96",
        cpu_model="--layers 4 --width 256",
    ),
    text(
        "math attention",
        "unfused-attention",
        "--math-attention",
        job="--shortest 1280 --longest 1280",
        cpu_model="--width 192 --batch 1",
    ),
    text("encoder, fixed length", "padding", "--pad-to 128"),
    text("LSTM, fixed length", "padding", "--pad-to 160", job="--model recurrent"),
    text("encoder, random order", "padding", "", "--group", job="--longest 128"),
    text("DDP, fixed length", "padding", "--pad-to 128", cpu_model="--batch 4", ranks=2),
    text(
        "one rank's samples longer",
        "token-imbalance",
        "--shard-by-length",
        "--group",
        job="--longest 512",
        cpu_model="--batch 1",
        ranks=2,
    ),
]
# Each kind of fault in `unet` and `text` again. No constant was set on these, and their sizes were chosen from the
# step times alone.
speech = partial(Fault, script=SPEECH, cpu_model="")
CODEC = "--model codec"
SPEECH_FAULTS = [
    speech("reverberation", "dataloader-stall", "--echoes 30", "--echoes 30 --workers {}"),
    speech("short epochs", "dataloader-stall", "", "--persistent", "--workers 1 --epoch-steps 4 --batch 1"),
    speech("rank decodes", "slow-rank", "--decodes 3", ranks=2),
    speech("garbage collection", "gc-pause", "--collect"),
    speech("edit distance in Python", "python-stall", "--edit-distance 500"),
    speech("full checkpointing", "full-recompute", "--checkpointing", cpu_model="--layers 3 --width 240"),
    speech(
        "unfused attention",
        "unfused-attention",
        "--unfused-attention",
        cpu_model="--layers 1 --frames 3072 --batch 1",
    ),
    speech(
        "unfused optimizer",
        "unfused-optimizer",
        "--unfused-optimizer",
        cpu_model="--width 480 --frames 32 --batch 1",
    ),
    speech(
        "tiny buckets",
        "small-buckets",
        "--bucket-mb 0.0001",
        "--bucket-mb {}",
        cpu_model="--layers 5 --width 48 --frames 32 --batch 2",
        ranks=2,
    ),
    speech(
        "reduce every micro-batch",
        "sync-every-microbatch",
        "--always-reduce",
        job="--accumulate 4",
        cpu_model="--width 336 --frames 32 --batch 1",
        ranks=2,
    ),
    speech("fixed length", "padding", "--pad-to 160", job=CODEC, cpu_model="--width 256"),
    speech("random order", "padding", "", "--group", f"{CODEC} --longest 200", cpu_model="--batch 8"),
    speech("DDP, fixed length", "padding", "--pad-to 160", job=CODEC, cpu_model="--batch 6", ranks=2),
    speech(
        "one rank's clips longer",
        "token-imbalance",
        "--shard-by-length",
        "--group",
        f"{CODEC} --longest 1600",
        cpu_model="--batch 1",
        ranks=2,
    ),
]
SETS = {
    "gpt": GPT_FAULTS,
    "vit": VIT_FAULTS,
    "unet": UNET_FAULTS,
    "text": TEXT_FAULTS,
    "speech": SPEECH_FAULTS,
}
