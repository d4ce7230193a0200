"""Does the advice pay what it promised? Plant a fault, record, apply the top finding's fix, measure again.

    python benchmarks/advice.py [--device cuda] [--rounds 3] [--only NAME ...]

Each round runs every fault once, so that a slow spell of the machine spreads over all of them. The real
gain is the change in the median step, as the example itself times it.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import mfu_audit

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_gpt.py"
CUDA_MODEL = "--layers 12 --width 1024 --heads 16 --seq-len 1024 --vocab 50304 --batch 8"


@dataclass(frozen=True)
class Fault:
    name: str
    rule: str
    planted: str
    # The flags that replace `planted`. `{}` takes the value that `value` finds in the finding's fix.
    fixed: str = ""
    value: str = ""
    job: str = ""
    # Sizes at which a CPU shows the fault; None where it cannot. On CUDA, CUDA_MODEL replaces them.
    cpu_model: str | None = "--layers 2"
    ranks: int = 1


WORKERS = r"num_workers=(\d+)"
DDP = "--parallel ddp"
FAULTS = [
    Fault(
        "loader sleeps",
        "dataloader-stall",
        "--slow-loader-ms 100",
        "--slow-loader-ms 100 --workers {}",
        WORKERS,
    ),
    Fault(
        "loader computes",
        "dataloader-stall",
        "--slow-loader-ms 40",
        "--slow-loader-ms 40 --workers {}",
        WORKERS,
        "--slow-loader-by work",
    ),
    Fault("rank sleeps", "slow-rank", "--slow-rank-ms 80", job=DDP, ranks=2),
    Fault("rank computes", "slow-rank", "--slow-rank-ms 80 --slow-rank-by work", job=DDP, ranks=2),
    Fault("garbage collection", "gc-pause", "--gc-every 1"),
    Fault(
        "full checkpointing",
        "full-recompute",
        "--checkpointing reentrant",
        "--checkpointing selective",
        cpu_model="--layers 2 --width 768 --seq-len 64 --batch 8",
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
        r"bucket_cap_mb=(\d+)",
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
        r"into (\d+) micro",
        "--parallel pp --schedule gpipe --batch 8",
        "--layers 4",
        ranks=2,
    ),
    Fault(
        "heavy last stage",
        "stage-imbalance",
        "--layers 2 --heavy-last-stage 4",
        "--layers 6",
        job="--parallel pp --batch 8 --microbatches 8",
        cpu_model="",
        ranks=2,
    ),
    Fault("fp32", "fp32-matmul", "--dtype fp32", cpu_model=None),
    Fault("odd vocabulary", "gemm-alignment", "--vocab 50257", "--vocab {}", r" to (\d+)", cpu_model=None),
    Fault("eager elementwise", "unfused-elementwise", "", "--compile", cpu_model=None),
    Fault("syncs", "host-sync", "--item-syncs", job="--compile", cpu_model=None),
]


def run(fault: Fault, flags: str, device: str, record_to: Path | None = None) -> float:
    """The job's median step in ms."""
    model = CUDA_MODEL if device == "cuda" else fault.cpu_model
    command = [sys.executable]
    if fault.ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(fault.ranks)]
    command += [str(EXAMPLE), *f"--device {device} --steps 24 {model} {fault.job} {flags}".split()]
    if record_to:
        command = [
            sys.executable,
            "-m",
            "mfu_audit",
            "profile",
            "--out",
            str(record_to),
            "--steps",
            "5",
            "--",
            *command,
        ]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.rpartition("RESULT ")[2].splitlines()[0])["step_ms"]


def trial(fault: Fault, device: str) -> float | None:
    """The predicted gain's error, or None if the planted fault is not the first finding."""
    with tempfile.TemporaryDirectory() as folder:
        before_ms = run(fault, fault.planted, device, Path(folder))
        findings = mfu_audit.analyze(folder).to_dict()["findings"]
    if not findings or findings[0]["rule"] != fault.rule:
        print(
            f"{fault.name:<26}MISSED: {[(f['rule'], round(f['gain_ms'], 1)) for f in findings]}", flush=True
        )
        return None
    value = re.search(fault.value, findings[0]["fix"]).group(1) if fault.value else ""
    real_ms = before_ms - run(fault, fault.fixed.format(value), device)
    predicted_ms = findings[0]["gain_ms"]
    error = abs(predicted_ms - real_ms) / abs(real_ms)
    print(
        f"{fault.name:<26}{fault.rule:<24}{before_ms:8.1f}{predicted_ms:11.1f}{real_ms:8.1f}{error:8.0%}",
        flush=True,
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="faults or rules whose name holds one of these words")
    args = parser.parse_args()
    faults = [fault for fault in FAULTS if fault.cpu_model is not None]
    if args.device == "cuda":
        import torch

        faults = [fault for fault in FAULTS if fault.ranks <= torch.cuda.device_count()]
    faults = [f for f in faults if not args.only or any(word in f"{f.name} {f.rule}" for word in args.only)]
    if not faults:
        parser.error("no fault can run with these options")
    print(f"{'fault':<26}{'first finding':<24}{'step ms':>8}{'predicted':>11}{'real':>8}{'error':>8}")
    trials = [(fault, trial(fault, args.device)) for _ in range(args.rounds) for fault in faults]
    print("\nmedian error by fault")
    for fault in faults:
        errors = [error for tried, error in trials if tried is fault and error is not None]
        print(f"  {fault.name:<26}{f'{statistics.median(errors):.0%}' if errors else 'missed':>8}")
    errors = [error for _, error in trials if error is not None]
    print(f"planted fault first in {len(errors)} of {len(trials)} runs ({len(errors) / len(trials):.0%})")
    if errors:
        print(f"median error of the predicted gain: {statistics.median(errors):.1%}")


if __name__ == "__main__":
    main()
